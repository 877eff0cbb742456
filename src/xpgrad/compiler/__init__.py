"""The compiler behind `jit`. Nothing here knows a device.

A backend that generates code describes itself in a `target.Target` and calls `lower.lower`, which
takes these steps:

1. `passes` rewrites the graph, with `scans`, `simplify`, `reductions`, `products`, `convolutions`,
   `attention` and `epilogues`.
2. `fusion` picks the values to store, by their `kinds` and `costs`, and by the `placement` of what
   libraries read and write. `grouping` puts those with the same points into one loop.
3. `storage` gives each a buffer, and `histories` those of a scan.
4. `loops` writes each loop in `scalars`, at positions of `index`, and `emit` makes `ir` of it.
   `commits` has the loops that write cells, or just the part that `changes`.
5. `schedule` orders the steps, and gathers small loops into kernels.

The backend renders the `program.Program` that results. `runtime` and `memory` help it to run that.
"""
