"""Which values are materialised, and which of them share a loop."""
