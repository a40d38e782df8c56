"""Fused ops on PyTorch's tensors, with gradients, and on NumPy's arrays.

A result is of the same kind as its input. Memory on the CPU is read where it lies. A tensor on a card is copied to the
host, and the result is copied back. In every max NaN wins, and of equal values the first alone gets the gradient.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import check_together, default_threads, is_tensor, lendable, whole_number
from ._imports import importing

__all__ = ["chamfer", "list_max", "masked_max", "sliding_max", "window_count"]

# A `torch.Tensor` or a `numpy.ndarray`.
Array = TypeVar("Array")


def _differentiable(run: Callable[[], tuple[NDArray[Any], _native.Pullback]], *inputs: Any, needs_inputs: bool = False) -> Any:
    if not is_tensor(inputs[0]):
        return run()[0]
    with importing:
        from ._autograd import Op
    return Op.apply(run, needs_inputs, *inputs)


def _sides(name: str, value: Any, count: int, least: int) -> list[int]:
    return [whole_number(name, side, least) for side in (value if np.ndim(value) else [value] * count)]


def list_max(maps: Iterable[Array]) -> Array:
    """The element-wise max of floats of one shape. For the gradient it keeps one byte an element, and no map.

    A list is read in one sweep. Any other iterable, such as a generator, is read one map at a time, and each map is
    dropped before the next is asked for.
    """
    if not isinstance(maps, Iterable):
        raise TypeError(f"maps: expected a list or a generator, found {type(maps).__name__}")
    running, count, shape, tokens = _native.RunningMax(), 0, (), []
    first: Any = None
    shared: Any = None
    groups: Iterable[Sequence[Any]] = [maps] if isinstance(maps, list | tuple) else map(lambda each: [each], maps)  # noqa: C417
    for group in groups:
        named = {f"maps[{index}]": each for index, each in enumerate(group, count)}
        arrays = [lendable(name, each) for name, each in named.items()]
        if group and first is None:
            # It has the first map's kind and device, and none of its memory.
            first, shape = group[0].new_empty(0).detach() if is_tensor(group[0]) else np.empty(0), tuple(group[0].shape)
        check_together({"maps[0]": first, **named})
        running.offer(arrays, default_threads())
        if is_tensor(first):
            with importing:
                from ._autograd import Shared, Token
            shared = shared or Shared(running)
            tokens += [Token.apply(each, shared, index) for index, each in enumerate(group, count) if each.requires_grad]
        count += len(group)
        del group, named, arrays
    values = running.finish(default_threads()).reshape(shape)
    if not is_tensor(first):
        return cast(Array, values)
    with importing:
        from ._autograd import Max, Place
    return cast(Array, Max.apply(values, Place.of(first), shared, *tokens))


def masked_max(x: Array, mask: Any, dim: int = 0, keepdim: bool = False) -> Array:
    """The max of `x` along `dim` where `mask` is true, as `x[mask].max(0).values` but with no copy.

    `mask` is that axis alone, or has all axes of `x`, each as long or of length 1. Where it selects nothing, the
    result is `-inf` and nothing gets a gradient.
    """
    values, chosen = lendable("x", x), lendable("mask", mask)
    if is_tensor(x) and is_tensor(mask) and mask.device.type != "cpu":
        check_together({"x": x, "mask": mask})
    dim = whole_number("dim", dim, -(2**32))
    found = _differentiable(lambda: _native.masked_max(values, chosen, dim, default_threads()), x)
    return cast(Array, found if keepdim else found.squeeze(dim))


def sliding_max(
    x: Array, window: int | Sequence[int], stride: int | Sequence[int] = 1, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1
) -> Array:
    """Max-pooling over the last axes of `x`, at a cost that does not depend on the window.

    `window` has a side for each of 1 to 3 axes, and one number stands for a square. The other arguments are those of
    `max_pool2d`, but the default `stride` is 1.
    """
    values, sides = lendable("x", x), _sides("window", window, 2, 1)
    others = [("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)]
    lists = [sides, *(_sides(name, value, len(sides), least) for name, value, least in others)]
    return cast(Array, _differentiable(lambda: _native.sliding_max(values, lists, default_threads()), x))


def window_count(
    mask: Array, window: int | Sequence[int], stride: int | Sequence[int] = 1, count: Literal["channels", "ones"] = "channels"
) -> Array:
    """For each window of `[images, channels, height, width]`, how many channels hold a non-zero value in it.

    The result is `[images, rows, columns]` of int32, or `[rows, columns]` for a mask of 3 or 2 axes. With
    `count="ones"` it counts the non-zero values. The mask may hold booleans, integers or floats.
    """
    values, size, step = lendable("mask", mask), _sides("window", window, 2, 1), _sides("stride", stride, 2, 1)
    for name, pair in (("window", size), ("stride", step)):
        if len(pair) != 2:
            raise ValueError(f"{name}: expected one number or two, found {pair}")
    if count not in ("channels", "ones"):
        raise ValueError(f'count: expected "channels" or "ones", found {count!r}')
    counts = _native.window_count(values, size, step, count == "ones", default_threads())
    if not is_tensor(mask):
        return cast(Array, counts)
    with importing:
        from ._autograd import Place
    return cast(Array, Place(cast(Any, mask).device).tensor(counts))


def chamfer(a: Array, b: Array, reduction: Literal["mean", "sum", "none"] = "mean") -> Array:
    """The Chamfer distance between the point sets `[sets, n, dimensions]` and `[sets, m, dimensions]`.

    For each pair of sets it is the squared distance from a point to the nearest of the other set, averaged over each
    set, with the two directions added. `reduction` is over the sets. Float32 in up to 4 dimensions takes one index a
    point, and anything else `[sets, n, m]`.
    """
    sets = lendable("a", a), lendable("b", b)
    check_together({"a": a, "b": b})
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction: expected "mean", "sum" or "none", found {reduction!r}')
    distances = _differentiable(lambda: _native.chamfer(*sets, default_threads()), a, b, needs_inputs=True)
    return cast(Array, distances if reduction == "none" else getattr(distances, reduction)())
