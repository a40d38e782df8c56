"""The `leanburn` and `train` commands."""

import sys

from . import _native


def main(*first: str) -> int:
    return _native.run_command(["leanburn", *first, *sys.argv[1:]], [sys.executable, "-m", "leanburn"])


def train() -> int:
    return main("train")


if __name__ == "__main__":
    sys.exit(main())
