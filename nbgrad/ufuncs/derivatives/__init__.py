"""Derivatives of routines, as routines."""
