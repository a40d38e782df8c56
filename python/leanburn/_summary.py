"""A model's memory by layer, from shapes alone."""

import json
from html import escape
from os import PathLike
from typing import Any

from torch import nn

from ._export import Arguments
from ._wrap import Wrapped


class Summary:
    """Prints as a table in a terminal and in a notebook.

    Attributes:
        rows: A dictionary for each layer, ready for `pandas.DataFrame`. Its keys are `name`, `shape`, `parameters`,
            `falls_back`, and in bytes `weight_bytes`, `gradient_bytes`, `buffer_bytes`, `output_bytes`,
            `pytorch_saved_bytes`, `saved_bytes` and `scratch_bytes`.
        parameters: How many the model has.
        pytorch_saved_bytes: What PyTorch's autograd saves for the backward pass, without the weights.
        peak_bytes: The most that a step of the wrapped model adds to the process, as `wrap`'s budget counts it.
        budget_bytes: That budget, or None.
        chunk: The samples that such a step takes at a time, or the slices of them.
        threads: How many it uses.
        arithmetic: Its operations, over those of a single pass.
        spilled_bytes: What it writes to the spill folder.
    """

    def __init__(self, figures: str, text: str, cells: list[list[str]], sentences: list[str]) -> None:
        found = json.loads(figures)
        self.rows: list[dict[str, Any]] = found["layers"]
        self.parameters: int = found["parameters"]
        self.pytorch_saved_bytes: int = found["pytorch_saved_bytes"]
        self.peak_bytes: int = found["peak_bytes"]
        self.budget_bytes: int | None = found["budget_bytes"]
        self.chunk: int = found["chunk"]
        self.threads: int = found["threads"]
        self.arithmetic: float = found["arithmetic"]
        self.spilled_bytes: int = found["spilled_bytes"]
        self._text, self._cells, self._sentences = text, cells, sentences

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            sides = ["left"] * 2 + ["right"] * (len(cells) - 2)
            return "<tr>" + "".join(f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>' for cell, side in zip(cells, sides)) + "</tr>"

        header, *layers, sums = self._cells
        table = f"<thead>{row(header, 'th')}</thead><tbody>{''.join(row(layer, 'td') for layer in layers)}</tbody><tfoot>{row(sums, 'th')}</tfoot>"
        return f"<table>{table}</table><p>{'<br>'.join(map(escape, self._sentences))}</p>"


def summary(
    model: nn.Module,
    example: Any,
    budget: str | int | None = None,
    *,
    spill: str | PathLike[str] | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Summary:
    """What a step on a batch like `example` takes, layer by layer: in PyTorch, and wrapped with these arguments.

    Nothing is run, so an example on the meta device may be larger than the memory. The arguments are those of `wrap`.
    A model that is wrapped already keeps its own.
    """
    arguments = Arguments.of_example(example, model)
    wrapped = model if isinstance(model, Wrapped) else Wrapped(model, arguments.samples, budget, spill, device, threads)
    export, tracked, count = wrapped._plan(arguments)
    return Summary(*export.module.summary(arguments.samples, tracked, count))
