"""The kernel generator: scalar expressions, the loops around them, and their compilation."""
