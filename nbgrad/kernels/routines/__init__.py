"""Users' kernels: expressions with loops and arrays around them, and what simplifies those."""
