"""Aids for testing code that uses nbgrad."""

from nbgrad.testing.comparison import assert_close
from nbgrad.testing.mock import register_mock_device

__all__ = ["assert_close", "register_mock_device"]
