"""The Python of the README and the guides."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]


def run(names, *pages):
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)]
    assert len(blocks) >= 2
    for block in blocks:
        exec(block, names)  # noqa: S102


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_pytorch_guide_and_the_readme_train_and_export():
    run(names := {}, "docs/guides/pytorch.md", "README.md")
    assert all(parameter.grad.isfinite().all() for parameter in names["model"].parameters()) and Path("net.pt2").exists()


def test_the_arrays_guide_gives_pytorchs_results():
    run(names := {}, "docs/guides/arrays.md")
    assert torch.equal(sum(item.grad for item in names["maps"]), torch.ones(8, 64, 64))
    assert torch.equal(names["counts"].float(), torch.nn.functional.max_pool2d(names["mask"].float(), 40, 1).sum(1))
