"""Train PyTorch models that do not fit in memory: exact, budgeted and fast.

    net = leanburn.wrap(model, example, budget="512 MiB")
    criterion(net(batch), labels).backward()

Importing this package imports neither PyTorch nor NumPy. Each name brings what it needs when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from . import _native
from ._errors import BudgetError
from ._imports import importing

if TYPE_CHECKING:
    from . import ops
    from ._scans import Description, Registration, Scan, describe, read_scan, register, segment
    from ._summary import Summary, summary
    from ._wrap import Wrapped, wrap

__all__ = [
    "BudgetError",
    "Description",
    "Registration",
    "Scan",
    "Summary",
    "Wrapped",
    "describe",
    "empty_cache",
    "ops",
    "read_scan",
    "register",
    "segment",
    "summary",
    "wrap",
]
__version__: str = _native.VERSION

_MODULES = {
    "_scans": ("Description", "Registration", "Scan", "describe", "read_scan", "register", "segment"),
    "_summary": ("Summary", "summary"),
    "_wrap": ("Wrapped", "wrap"),
}


def empty_cache() -> None:
    """Give the system the freed memory that leanburn keeps for its next call."""
    _native.release_memory()


def __getattr__(name: str) -> object:
    with importing:
        if name == "ops":
            return import_module(".ops", __name__)
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
