"""Loops as programs for a GPU's threads, compiled by Numba or run on its simulator."""
