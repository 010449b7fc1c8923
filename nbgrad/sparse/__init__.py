"""Sparse tensors: ways to store and exchange data, which compute only through ``to_dense()``.

A sparse tensor is a `Tensor` whose spec has the dense shape and the flag SPARSE, and whose storage
is an `Entries`. The plan cache refuses that flag, which keeps it from every kernel and view.
"""
