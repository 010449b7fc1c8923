"""The protocols by which NumPy, Numba and other libraries take tensors."""
