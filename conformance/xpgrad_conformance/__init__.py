"""The conformance suite: every operation against NumPy, on every device, with and without `jit`.

`records` holds the cases as data, `checks` what is asked of each, and `runner` asks it.
"""
