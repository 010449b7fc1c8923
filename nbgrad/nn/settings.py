"""How layers print their settings."""

from __future__ import annotations


def settings_of(layer: object, *names: str) -> str:
    return ", ".join(f"{name}={getattr(layer, name)}" for name in names)
