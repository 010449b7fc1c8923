"""From the bytecode of a Python function to a routine."""
