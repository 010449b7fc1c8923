"""How layers print their settings."""


def settings_of(layer: object, *names: str) -> str:
    return ", ".join(f"{name}={getattr(layer, name)}" for name in names)
