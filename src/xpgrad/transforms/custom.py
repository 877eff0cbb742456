"""To come."""

custom_jvp = custom_vjp = None
