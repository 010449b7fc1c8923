"""Aids for testing code that uses nbgrad."""

from nbgrad.testing.mock import register_mock_device

__all__ = ["register_mock_device"]
