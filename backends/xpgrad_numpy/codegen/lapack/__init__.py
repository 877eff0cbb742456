"""Linear algebra by SciPy's LAPACK, which generated code calls without Python.

All of it goes to that one library. NumPy has another OpenBLAS, with other threads, and a step that
alternates between the two runs at half the speed.
"""
