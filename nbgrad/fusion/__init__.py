"""Record launches, fuse them into few kernels, and replay those in one native call."""
