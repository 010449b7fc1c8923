"""nbgrad does not use cuDNN. As in a PyTorch built without it, its switches change nothing."""

enabled, allow_tf32, benchmark, deterministic = True, True, False, False


def is_available() -> bool:
    return False
