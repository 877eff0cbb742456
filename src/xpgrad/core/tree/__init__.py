"""Cells, and the one walk over the trees that hold them."""
