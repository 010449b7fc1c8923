"""The operator families. Each supplies meta rules, kernels and derivatives to its members."""
