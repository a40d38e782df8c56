"""Arguments on their way to the native module. Nothing here imports PyTorch."""

import operator
import os
import sys
from typing import Any

import numpy as np
from numpy.ma import MaskedArray
from numpy.typing import NDArray

# An argument's name, and its array.
Named = tuple[str, NDArray[Any]]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def default_threads() -> int:
    """PyTorch's, which are 1 in a loader's worker; or else one for each core."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected a whole number, found {value!r}") from None
    if not least <= number < 2**32:
        raise ValueError(f"{name}: expected from {least} to 4,294,967,295, found {number}")
    return number


def lendable(name: str, value: Any) -> Named:
    """The value's own memory, unless it is on a card, or in a layout or a type that the kernels cannot read."""
    if is_tensor(value):
        torch = sys.modules["torch"]
        if value.is_meta:
            raise ValueError(f"{name}: it is on the meta device, which has no values")
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            raise TypeError(f"{name}: expected a dense tensor, found a sparse, nested or quantised one")
        try:
            value = (value.detach().float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        except TypeError as problem:
            raise TypeError(f"{name}: {problem}") from None
    if not isinstance(value, np.ndarray) or isinstance(value, MaskedArray):
        raise TypeError(f"{name}: expected a tensor or a NumPy array, found {type(value).__name__}")
    if value.dtype.kind not in "biuf" or value.itemsize > 8:
        raise TypeError(f"{name}: expected real numbers of up to 64 bits, found {value.dtype}")
    is_aligned = value.flags.aligned and all(stride >= 0 and stride % value.itemsize == 0 for stride in value.strides)
    return name, value if is_aligned and value.dtype.isnative else np.array(value, value.dtype.newbyteorder("="), order="C")


def check_together(arguments: dict[str, Any]) -> None:
    """Refuses a mix of tensors and arrays, or of devices."""
    places = {name: f"a tensor on {value.device}" if is_tensor(value) else "no tensor" for name, value in arguments.items()}
    first = next(iter(places))
    for name, place in places.items():
        if place != places[first]:
            error = ValueError if "no tensor" not in (place, places[first]) else TypeError
            raise error(f"{name}: it is {place}, and {first} is {places[first]}; move them to one place")
