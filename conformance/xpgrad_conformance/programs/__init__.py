"""Random programs, run eagerly and under `jit`. They guard the compiler.

`steps` and `control_flow` have the parts. `program` puts them together, and `search` lets
Hypothesis choose.
"""
