"""A PyTorch module that runs another's whole batch through leanburn's schedule."""

from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from . import _native
from ._arrays import Named, default_threads, lendable, whole_number
from ._autograd import Place
from ._export import Arguments, Export

# The graphs that a wrapped model remembers: one for each mode and each shape of a sample.
MAX_EXPORTS = 16


class _Step(torch.autograd.Function):
    """`tensors` are the inputs, and then the model's state."""

    @staticmethod
    def forward(ctx: Any, export: Export, inputs: list[str], tracked: list[bool], threads: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        names, kinds = zip(*[(name, "input") for name in inputs], *((f"model: its {name}", kind) for name, kind in export.state))
        # The backward pass needs the buffers as they are now, and a later call changes them.
        values = [
            torch.zeros((), dtype=torch.float32) if kind == "counter" else tensor.to(torch.float32, copy=True) if kind == "buffer" else tensor
            for tensor, kind in zip(tensors, kinds)
        ]
        seed = int(torch.randint(2**62, (), device="cpu")) if export.is_random else 0
        outputs, buffers, ctx.call = export.module.forward(list(map(lendable, names, values)), tracked, seed, threads)
        for place, array in buffers:
            buffer, new = tensors[len(inputs) + place], torch.from_numpy(array)
            buffer.add_(int(new)) if export.state[place][1] == "counter" else buffer.copy_(new)
        ctx.save_for_backward(*values)
        ctx.set_materialize_grads(False)
        ctx.names, ctx.place = names, Place.of(tensors[0])
        return (*map(ctx.place.tensor, outputs),)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given: list[Named | None] = [None if gradient is None else lendable("gradient", gradient) for gradient in gradients]
        found = ctx.call.backward(list(map(lendable, ctx.names, ctx.saved_tensors)), given)
        return None, None, None, None, *(None if array is None else ctx.place.tensor(array) for array in found)


class Wrapped(nn.Module):
    """What `wrap` returns. Its submodules, parameters and buffers are the model's own, under the same names."""

    def __init__(
        self, model: nn.Module, samples: int, budget: str | int | None, spill: str | PathLike[str] | None, device: str, threads: int | None
    ) -> None:
        super().__init__()
        if isinstance(model, Wrapped):
            model = model.__wrapped__
        if isinstance(budget, bool) or not isinstance(budget, str | int | float | None):
            raise TypeError(f'budget: expected bytes, or a size such as "512 MiB", found {budget!r}')
        if not isinstance(spill, str | PathLike | None):
            raise TypeError(f"spill: expected the path of a folder, found {spill!r}")
        shared = {name: vars(model)[name] for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training")}
        # As a submodule, the model would put a prefix before every name.
        self.__dict__.update(shared, __wrapped__=model)
        # With one sample, the axis of the batch could not be told from any other of length 1.
        self._example_samples = max(samples, 2)
        self._limits = (None if budget is None else str(budget), spill, str(device))
        self._threads = None if threads is None else whole_number("threads", threads, 1)
        self._start()

    def _start(self) -> None:
        self._resources = _native.Resources(*self._limits)
        self._exports: dict[tuple[object, ...], Export] = {}

    def _export(self, arguments: Arguments) -> Export:
        key = arguments.key(self.__wrapped__)
        self._exports[key] = export = self._exports.pop(key, None) or Export(self.__wrapped__, arguments, self._example_samples, self._resources)
        if len(self._exports) > MAX_EXPORTS:
            del self._exports[next(iter(self._exports))]
        return export

    def _plan(self, arguments: Arguments) -> tuple[Export, list[bool], int]:
        """The graph of a call, which of its tensors get a gradient, and its threads."""
        export = self._export(arguments)
        export.check_length(self.__wrapped__, arguments)
        return export, export.tracked(self.__wrapped__, arguments), self._threads or default_threads()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        export, tracked, threads = self._plan(arguments)
        tensors = *arguments.tensors.values(), *export.tensors(self.__wrapped__)
        return export.result(_Step.apply(export, list(arguments.tensors), tracked, threads, *tensors))

    def train(self, mode: bool = True) -> "Wrapped":
        self.__wrapped__.train(mode)
        self.training = mode
        return self

    def __getattr__(self, name: str) -> Any:
        """The model's other attributes and methods, which do not go through leanburn."""
        if name.startswith("__") or "__wrapped__" not in vars(self):
            return super().__getattr__(name)
        return getattr(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        """An attribute of the model is set on the model, where its `forward` reads it."""
        if name not in vars(self) and name in vars(vars(self).get("__wrapped__", self)):
            setattr(self.__wrapped__, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_resources", "_exports")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()


def wrap(
    model: nn.Module,
    example: Any,
    budget: str | int | None = None,
    *,
    spill: str | PathLike[str] | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Wrapped:
    """A module that computes what `model` does, in chunks and on fused kernels, as one node of autograd.

    The outputs, gradients and BatchNorm statistics are those of the whole batch, to rounding. It shares the model's
    parameters and buffers, so the model's optimiser and checkpoints keep working.

    Args:
        model: A module in float32 that `torch.export` can trace.
        example: One call's arguments: a batch, a tuple of arguments, or a dictionary of keywords. Only its shapes are
            read, so it may be on the meta device. Later batches may have any length, and another shape of sample is
            traced again.
        budget: The most that a step may add to the process, besides its outputs and their gradients and those of its
            inputs: bytes, or a size such as "512 MiB". Without one, a step may use the free memory.
        spill: A folder on a disk, for what does not fit the budget and would be slow to compute again.
        device: Where leanburn computes, as `leanburn devices` lists them. Tensors get there through the host.
        threads: How many threads it uses. The default is `torch.get_num_threads()`.

    Raises:
        BudgetError: If no plan for the example fits. It names the smallest budget that works.
        ValueError: If the model has layers that leanburn cannot run. It lists them all.
    """
    arguments = Arguments.of_example(example, model)
    wrapped = Wrapped(model, arguments.samples, budget, spill, device, threads)
    export, tracked, count = wrapped._plan(arguments)
    export.module.prepare(wrapped._example_samples, tracked, count)
    return wrapped
