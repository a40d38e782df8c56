"""Times the Python package in turns with the same work from the command or from Rust."""

import sys
import tempfile
from collections.abc import Callable

from cases import PPF
from graphs import SGD
from runner import Row, Runner, summarised


def compare(runner: Runner, rounds: int) -> Row:
    def in_turns(native: Callable[[], Row], case: str, runs: int, *options: object) -> Row:
        pairs = [(native(), runner.peer(case, "leanburn", runs, *options)) for _ in range(rounds)]
        return {side: summarised(list(turns)) for side, turns in zip(("native", "python"), zip(*pairs))}

    with tempfile.TemporaryDirectory() as folder:
        runner.run(sys.executable, "reference/export.py", "resnet-step", f"{folder}/net.pt2")
        resnet = f"{folder}/net.pt2 --input 256,3,224,224 --set model.loss=cross-entropy {SGD} --set memory.budget=1GiB"
        return {
            "ppf-step": in_turns(lambda: runner.steps(f"{PPF} --input 2048,1024,4 --set memory.budget=256MiB", 1), "ppf-step", 1, "--size", 2048),
            "resnet-step": in_turns(lambda: runner.steps(resnet, 2), "resnet-step", 2),
            "stream-max": in_turns(lambda: runner.kernel("stream-max"), "stream-max", 7),
            "window-count": in_turns(lambda: runner.kernel("window-count"), "window-count", 7),
        }
