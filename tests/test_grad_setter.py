"""What may be assigned to ``.grad``, and what backward then does with it."""

import pytest

import nbgrad


class Bare(nbgrad.Tensor):
    pass


class Intercepting(nbgrad.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


def ones(*size, device=None, dtype=nbgrad.float64):
    return nbgrad.ones(size, dtype=dtype, device=device)


def leaf(*size, device=None):
    return ones(*size, device=device).requires_grad_()


def assert_refused(x, grad, match, error=RuntimeError):
    x.grad = old = x.detach().clone()
    with pytest.raises(error, match=match):
        x.grad = grad
    assert x.grad is old


@pytest.mark.parametrize("home", ["cpu", "last_accel"], indirect=True)
def test_a_matching_tensor_is_kept_and_accumulated_into(home):
    x, grad = leaf(2, device=home), ones(2, device=home)
    x.grad = grad
    x.sum().backward()
    assert x.grad is grad and grad.tolist() == [2, 2]
    x.grad = None
    assert x.grad is None
    x.grad = grad
    del x.grad
    assert x.grad is None


@pytest.mark.parametrize("size", [(), (2,)])
@pytest.mark.parametrize("cls", [nbgrad.Tensor, Bare, Intercepting])
@pytest.mark.parametrize(
    ("home", "away", "message"),
    [
        ("cpu", "accel", "device type"),
        ("accel", "cpu", "device type"),
        ("accel", "accel2", "{away}.*{home}"),
        ("accel2", "accel", "{away}.*{home}"),
    ],
    indirect=["home", "away"],
)
def test_another_device_is_refused(home, away, message, cls, size):
    message = message.format(home=home, away=away)
    assert_refused(leaf(*size, device=home), ones(*size, device=away).as_subclass(cls), message)


@pytest.mark.parametrize("home", ["cpu", "accel"], indirect=True)
def test_a_device_without_an_index_is_the_current_one(home):
    kind = nbgrad.device(home).type
    x = leaf(1, device=kind)
    x.grad = ones(1, device=f"{kind}:0")
    assert x.grad.device == x.device


def test_other_refusals():
    x = leaf(2)
    assert_refused(x, ones(2, dtype=nbgrad.float32), "dtype")
    for size in ((), (1,), (1, 2)):
        assert_refused(x, ones(*size), "size")
    assert_refused(x, x, "its own grad")
    assert_refused(x, [1.0, 1.0], "list", TypeError)


def test_layouts_must_match_but_coo_suits_any():
    tensors = [ones(2, 2), ones(2, 2).to_sparse(), ones(2, 2).to_sparse_csr()]
    for model in tensors:
        x = model.clone().requires_grad_()
        for grad in tensors:
            if grad.is_sparse or grad is model:
                x.grad = grad
                assert x.grad is grad
            else:
                assert_refused(x, grad, "layout")


def test_a_coo_gradient_is_checked_like_any_other(device, accel):
    x, elsewhere = leaf(2, 2), accel if device == "cpu" else "cpu"
    assert_refused(x, ones(2, 1).to_sparse(), "size")
    assert_refused(x, ones(2, 2).to_sparse().float(), "dtype")
    assert_refused(x, ones(2, 2).to_sparse().to(elsewhere), "device type")


def test_a_dense_gradient_accumulates_onto_a_sparse_one():
    x = leaf(2)
    x.grad = sparse = nbgrad.tensor([0.0, 5.0], dtype=x.dtype).to_sparse()
    x.sum().backward()
    assert x.grad.tolist() == [1, 6] and sparse.to_dense().tolist() == [0, 5]


def test_a_zero_tensor_is_checked_then_stored_as_real_zeros():
    x = leaf(2)
    assert_refused(x, nbgrad.efficient_zeros(3, dtype=x.dtype), "size")
    x.grad = zeros = nbgrad.efficient_zeros(2, dtype=x.dtype)
    x.sum().backward()
    assert x.grad.tolist() == [1, 1] and zeros.is_zerotensor()
