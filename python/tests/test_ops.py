import re
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from leanburn import ops
from models import chamfer

MASK = torch.tensor([True, False, True, True, False])
# Each op, the same in plain PyTorch, and the shapes of its inputs.
CASES = {
    "list_max": (lambda *maps: ops.list_max(list(maps)), lambda *maps: torch.stack(maps).amax(0), [(3, 7)] * 5),
    "list_max of a generator": (lambda *maps: ops.list_max(iter(maps)), lambda *maps: torch.stack(maps).amax(0), [(2, 3, 2)] * 3),
    "masked_max": (lambda x: ops.masked_max(x, MASK, dim=-2), lambda x: x[:, MASK].amax(1), [(2, 5, 3)]),
    "masked_max of all axes": (lambda x: ops.masked_max(x, MASK[None], 1, keepdim=True), lambda x: x[:, MASK].amax(1, True), [(3, 5)]),
    "sliding_max": (lambda x: ops.sliding_max(x, (3, 4)), lambda x: F.max_pool2d(x, (3, 4), 1), [(2, 7, 6)]),
    "sliding_max in 3D": (lambda x: ops.sliding_max(x, [2] * 3, 2, 1, 2), lambda x: F.max_pool3d(x, 2, 2, 1, 2), [(1, 2, 4, 5, 4)]),
    "chamfer": (ops.chamfer, chamfer, [(3, 9, 3), (3, 5, 3)]),
}


@pytest.mark.parametrize("case", CASES)
def test_gradcheck(case):
    op, _, shapes = CASES[case]
    assert torch.autograd.gradcheck(op, [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: x.repeat_interleave(2, -1)[..., 1::2]])
def test_values_and_gradients_equal_pytorchs(case, view):
    op, reference, shapes = CASES[case]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, expected = op(*map(view, inputs)), reference(*inputs)
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(torch.autograd.grad(found, inputs, weights), torch.autograd.grad(expected, inputs, weights))


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, unaligned, lambda x: x.astype(">f4"), lambda x: x[::-1].copy()[::-1]])
def test_arrays_in_any_layout_are_read_right_and_left_alone(case, form):
    op, reference, shapes = CASES[case]
    inputs = [torch.randn(shape) for shape in shapes]
    arrays = [form(tensor.numpy().copy()) for tensor in inputs]
    for array in arrays:
        array.flags.writeable = False
    found = op(*arrays)
    assert isinstance(found, np.ndarray | np.float32)
    np.testing.assert_allclose(found, reference(*inputs), rtol=1e-5)
    assert all(np.array_equal(array, tensor) for array, tensor in zip(arrays, inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_keep_their_type(dtype):
    x = torch.randperm(42).reshape(1, 6, 7).to(dtype).requires_grad_()
    for found, expected in [(ops.sliding_max(x, 3), F.max_pool2d(x, 3, 1)), (ops.list_max([x, 20.5 - x]), x.maximum(20.5 - x))]:
        torch.testing.assert_close([found, *torch.autograd.grad(found.sum(), x)], [expected, *torch.autograd.grad(expected.sum(), x)])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32, torch.bfloat16])
def test_window_count(dtype):
    ones = (torch.rand(2, 70, 17, 23) < 0.02).float()
    channels, mask = F.max_pool2d(ones, (4, 6), (1, 2)).sum(1).int(), ones.to(dtype)
    torch.testing.assert_close(ops.window_count(mask, (4, 6), (1, 2)), channels)
    torch.testing.assert_close(ops.window_count(mask[1].mT, (6, 4), (2, 1)), channels[1].T)
    torch.testing.assert_close(ops.window_count(mask, 5, count="ones"), F.avg_pool2d(ones, 5, 1, divisor_override=1).sum(1).int())
    np.testing.assert_array_equal(ops.window_count(ones.numpy(), (4, 6), (1, 2)), channels)


def test_list_max_holds_no_map_and_gives_a_tie_to_the_first():
    weights, seen = torch.ones(300, requires_grad=True), []

    def make(index):
        assert all(earlier() is None for earlier in seen)
        values = weights[index] + torch.arange(4.0) * (index == 280)
        seen.append(weakref.ref(values.untyped_storage()))
        return values

    ops.list_max(make(index) for index in range(300)).sum().backward()
    assert {place: weights.grad[place].item() for place in weights.grad.nonzero()[:, 0].tolist()} == {0: 1, 280: 3}


def test_a_change_to_chamfers_input_is_caught():
    a, b = torch.randn(2, 5, 3, requires_grad=True), torch.randn(2, 4, 3)
    loss = ops.chamfer(a, b)
    b += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


X = torch.zeros(5, 4, 3)


@pytest.mark.parametrize(
    ("call", "error", "start"),
    [
        (lambda: ops.list_max([]), ValueError, "maps: "),
        (lambda: ops.list_max([X, X[1:]]), ValueError, "maps[1]: "),
        (lambda: ops.list_max([X, X.double()]), TypeError, "maps[1]: "),
        (lambda: ops.list_max([X, X.numpy()]), TypeError, "maps[1]: "),
        (lambda: ops.list_max([X.long()]), TypeError, "maps[0]: "),
        (lambda: ops.list_max([X[:0]]), ValueError, "maps[0]: "),
        (lambda: ops.list_max([X.to("meta")]), ValueError, "maps[0]: "),
        (lambda: ops.list_max([torch.zeros(1).expand(2**20, 2**25)]), MemoryError, "this needs"),
        (lambda: ops.masked_max(X, MASK.float()), TypeError, "mask: "),
        (lambda: ops.masked_max(X, MASK, 1), ValueError, "mask: "),
        (lambda: ops.masked_max(X, MASK, 3), ValueError, "dim: "),
        (lambda: ops.masked_max(X.to_sparse(), MASK), TypeError, "x: "),
        (lambda: ops.sliding_max(X, (5, 5)), ValueError, "window: "),
        (lambda: ops.sliding_max(X, 2, stride=0), ValueError, "stride: "),
        (lambda: ops.sliding_max(X, 2, stride=(1, 1, 1)), ValueError, "stride: "),
        (lambda: ops.sliding_max(X, 2.5), TypeError, "window: "),
        (lambda: ops.sliding_max(X.to(torch.complex64), 2), TypeError, "x: "),
        (lambda: ops.window_count(MASK, 1), ValueError, "mask: "),
        (lambda: ops.window_count(X, 4), ValueError, "window: "),
        (lambda: ops.window_count([[1]], 1), TypeError, "mask: "),
        (lambda: ops.chamfer(X, X[1:]), ValueError, "b: "),
        (lambda: ops.chamfer(X[0], X), ValueError, "a: "),
        (lambda: ops.chamfer(X, X.double()), TypeError, "b: "),
    ],
)
def test_a_wrong_argument_is_named(call, error, start):
    with pytest.raises(error, match=f"^{re.escape(start)}"):
        call()
