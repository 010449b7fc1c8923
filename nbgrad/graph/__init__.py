"""Dispatch and differentiation: plans, nodes, views, mutation and the engine."""
