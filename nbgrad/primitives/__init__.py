"""The operators that have kernels and derivative rules of their own."""
