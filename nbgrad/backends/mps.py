"""nbgrad does not run on Apple's GPUs. Programs ask here before they choose a device."""


def is_available() -> bool:
    return False


is_built = is_available
