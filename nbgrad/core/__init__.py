"""Dtypes, devices and layouts: what a tensor is, apart from its values."""
