import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def script(tmp_path):
    """Runs Python in a process of its own, and returns what it prints."""

    def run(source, timeout=120):
        prelude = f"import sys; sys.path += [{str(ROOT / 'reference')!r}, {str(ROOT / 'python/tests')!r}]\n"
        done = subprocess.run(
            [sys.executable, "-c", prelude + textwrap.dedent(source)], cwd=tmp_path, capture_output=True, text=True, timeout=timeout, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
