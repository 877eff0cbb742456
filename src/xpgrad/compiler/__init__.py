"""`jit`, and the compiler behind it. Nothing here knows a device.

A call goes through `jit` and `dispatch` (the caches), `tracing` (function to graph) and `plan`
(graph to backend). A backend that generates code then calls `lower.lower`, which runs `passes`,
`fusion`, `loops` and `schedule`, and gives a `program.Program` for the backend to render.
"""
