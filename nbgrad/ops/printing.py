def tensor_repr(tensor):
    return f"tensor({tensor.tolist()})"


def set_printoptions(): ...
