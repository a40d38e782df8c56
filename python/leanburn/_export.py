"""A module's graph for one kind of call, by `torch.export`."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import TensorArgument
from torch.utils import _pytree as pytree

from . import _native
from ._arrays import check_together


class Arguments:
    """Those of one call. Each tensor among them is a batch, and anything else is a constant of the graph."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        found, self.structure = pytree.tree_flatten_with_path((args, kwargs))
        self.leaves = [leaf for _, leaf in found]
        self.tensors: dict[str, Tensor] = {}
        for (_, place, *inner), leaf in found:
            if isinstance(leaf, Tensor):
                name = place.key if isinstance(place, pytree.MappingKey) else f"input {place.idx}" if len(args) > 1 else "input"
                self.tensors[name + pytree.keystr(tuple(inner))] = leaf
        if not self.tensors:
            raise TypeError(f"input: expected a tensor, found {', '.join(type(leaf).__name__ for leaf in self.leaves) or 'nothing'}")
        check_together(self.tensors)
        first = next(iter(self.tensors.values()))
        for name, tensor in self.tensors.items():
            if tensor.dtype != torch.float32:
                raise TypeError(f"{name}: expected float32, found {tensor.dtype}")
            if tensor.is_meta:
                raise ValueError(f"{name}: it is on the meta device, which has no values")
            if tensor.ndim == 0 or tensor.numel() == 0:
                raise ValueError(f"{name}: expected a batch with the samples along its first axis, found the shape {list(tensor.shape)}")
            if len(tensor) != len(first):
                raise ValueError(f"{name}: it has {len(tensor)} samples, and the first input has {len(first)}")
        self.samples, self.device = len(first), first.device

    @staticmethod
    def of_example(example: Any, model: nn.Module) -> "Arguments":
        """A tensor on the meta device stands for one of its shape, beside the model's parameters."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"model: expected a torch.nn.Module, found {type(model).__name__}")
        device = next(model.parameters(), torch.empty(0)).device

        def placed(tensor: Tensor) -> Tensor:
            return torch.empty((), dtype=tensor.dtype, device=device, requires_grad=tensor.requires_grad).expand(tensor.shape)

        example = pytree.tree_map_only(lambda leaf: isinstance(leaf, Tensor) and leaf.is_meta, placed, example)
        if isinstance(example, dict):
            return Arguments((), example)
        return Arguments(tuple(example) if isinstance(example, tuple | list) else (example,), {})

    def key(self, model: nn.Module) -> tuple[object, ...]:
        """All that a graph follows from."""
        # A tuple that grows from an iterator is not reused by CPython, and thousands would pile up in its free lists.
        leaves = [leaf.shape[1:] if isinstance(leaf, Tensor) else repr(leaf) for leaf in self.leaves]
        return repr(self.structure), *leaves, *map(_settings, model.modules())

    def trace(self, model: nn.Module, samples: int) -> ExportedProgram:
        """The model's graph for a call like this one, on a batch of so many `samples`."""
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            with FakeTensorMode(allow_non_fake_inputs=True):
                leaves = pytree.tree_map_only(Tensor, lambda leaf: torch.empty(samples, *leaf.shape[1:], dtype=leaf.dtype, device=leaf.device), self.leaves)
            try:
                return torch.export.export(model, *pytree.tree_unflatten(leaves, self.structure))
            except Exception as problem:
                shapes = ", ".join(f"{name} of {[samples, *tensor.shape[1:]]}" for name, tensor in self.tensors.items())
                raise ValueError(f"model: PyTorch cannot export it for {shapes}: {problem}") from problem


def _settings(layer: nn.Module) -> tuple[object, ...]:
    """What a trace takes as constant: the layer's mode, its numbers and words, and its tensors outside the state dictionary."""

    def frozen(value: object) -> object:
        if isinstance(value, Tensor):
            return id(value), value.is_inference() or value._version
        if isinstance(value, tuple):
            return (*map(frozen, value),)
        return value if isinstance(value, int | float | str) else None

    return type(layer), frozen((*vars(layer).values(), *map(layer._buffers.get, layer._non_persistent_buffers_set)))


def _numbers(program: ExportedProgram) -> str:
    """The operators and the constants that they compute with. Shapes are lists, and are left out."""
    calls = [(node.target, [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, int | float)]) for node in program.graph.nodes]
    scalars = [value.item() for value in program.constants.values() if isinstance(value, Tensor) and value.numel() == 1]
    return repr((calls, scalars))


class Export:
    def __init__(self, model: nn.Module, arguments: Arguments, samples: int, resources: _native.Resources) -> None:
        for name, parameter in model.named_parameters():
            if parameter.dtype != torch.float32:
                raise TypeError(f"model: its {name} is {parameter.dtype}; expected float32")
            if parameter.device != arguments.device:
                raise ValueError(f"{next(iter(arguments.tensors))}: it is on {arguments.device}, and the model's {name} on {parameter.device}")
        program = arguments.trace(model, samples)
        self._samples, self._numbers, self._takes_any_length = samples, _numbers(program), False
        program.example_inputs = None
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            # PyTorch warns of strided weights, but those in the file are not read.
            warnings.filterwarnings("ignore", "No complete tensor")
            torch.export.save(program, Path(folder, "model.pt2"))
            self.module = _native.Module(Path(folder, "model.pt2"), resources)
        self.state = self.module.state()
        self.is_random = self.module.is_random()
        self.outputs = [spec.arg for spec in program.graph_signature.output_specs]
        self.structure = program.call_spec.out_spec

    def check_length(self, model: nn.Module, arguments: Arguments) -> None:
        """Refuses a batch of another length than the trace's, if the model computes with that length."""
        if arguments.samples == self._samples or self._takes_any_length:
            return
        if _numbers(arguments.trace(model, self._samples + 1)) != self._numbers:
            raise ValueError(
                f"{next(iter(arguments.tensors))}: it has {arguments.samples} samples, but the model computes with the length of its batch, "
                f"as in x / len(x), and was traced for {self._samples}; do that outside the model"
            )
        self._takes_any_length = True

    def tensors(self, model: nn.Module) -> list[Tensor]:
        """The model's present ones, in the order of `state`."""
        found = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
        return [found[name] for name, _ in self.state]

    def tracked(self, model: nn.Module, arguments: Arguments) -> list[bool]:
        """Which of the inputs, and then of the state, get a gradient."""
        return [tensor.requires_grad and torch.is_grad_enabled() for tensor in (*arguments.tensors.values(), *self.tensors(model))]

    def result(self, tensors: tuple[Tensor, ...]) -> Any:
        """What the model returns, given the tensors in it."""
        rest = iter(tensors)
        return pytree.tree_unflatten([next(rest) if isinstance(output, TensorArgument) else output.value for output in self.outputs], self.structure)
