"""The public functions. `Tensor` binds most of them as methods."""
