"""The fused ops as nodes of PyTorch's autograd."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _native
from ._arrays import Named, default_threads, lendable


@dataclass(frozen=True)
class Place:
    """Where a result goes, and as what."""

    device: torch.device
    dtype: torch.dtype | None = None

    @staticmethod
    def of(tensor: Tensor) -> "Place":
        return Place(tensor.device, tensor.dtype)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device, self.dtype)


class Op(torch.autograd.Function):
    """`run` gives the output and its pullback, which reads the inputs again only if it `needs_inputs`."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], tuple[NDArray[Any], _native.Pullback]], needs_inputs: bool, *inputs: Tensor) -> Tensor:
        output, ctx.pullback = run()
        ctx.place = Place.of(inputs[0])
        ctx.save_for_backward(*(inputs if needs_inputs else ()))
        return ctx.place.tensor(output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = ctx.pullback.apply(lendable("gradient", gradient), [lendable("input", each) for each in ctx.saved_tensors], default_threads())
        return None, None, *(ctx.place.tensor(each) if is_needed else None for each, is_needed in zip(found, ctx.needs_input_grad[2:]))


@dataclass
class Shared:
    """What the nodes of one `list_max` share."""

    running: _native.RunningMax
    # Of the max, from the time that the backward pass reaches it.
    gradient: Named | None = None


class Token(torch.autograd.Function):
    """Stands for a map without holding it. Its backward pass runs just before that of whatever made the map."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shared: Shared, index: int) -> Tensor:
        ctx.shared, ctx.index, ctx.place, ctx.shape = shared, index, Place.of(values), values.shape
        return torch.zeros((), dtype=torch.float32, device="cpu")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None, None]:
        if ctx.shared.gradient is None:
            return None, None, None
        return ctx.place.tensor(ctx.shared.running.gradient(ctx.shared.gradient, ctx.index, default_threads()).reshape(ctx.shape)), None, None


class Max(torch.autograd.Function):
    """The finished max, as a function of its maps' tokens."""

    @staticmethod
    def forward(ctx: Any, values: NDArray[Any], place: Place, shared: Shared, *tokens: Tensor) -> Tensor:
        ctx.shared, ctx.count = shared, len(tokens)
        return place.tensor(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # A copy, since autograd may add to its own gradient in place before the last token has read it.
        ctx.shared.gradient = lendable("gradient", gradient.clone(memory_format=torch.contiguous_format))
        return None, None, None, *[torch.zeros((), dtype=torch.float32, device="cpu")] * ctx.count
