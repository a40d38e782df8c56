"""Runs leanburn and its peers, each in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]
ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Runner:
    device: str
    threads: int
    environment: dict[str, str] = field(default_factory=dict)

    def run(self, *words: object, may_fail: bool = False) -> Any:
        """The JSON on its last line."""
        threads = dict.fromkeys(["OMP_NUM_THREADS", "RAYON_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], str(self.threads))
        environment = {**os.environ, **threads, **self.environment}
        done = subprocess.run([str(word) for word in words], cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
        if done.returncode and not may_fail:
            sys.exit(f"{done.stdout}{done.stderr}\n{words} exited with {done.returncode}")
        return {"failed": done.stderr.strip().splitlines()[-1]} if done.returncode else json.loads(done.stdout.splitlines()[-1])

    def cargo(self, command: str, *words: object) -> Any:
        features = [] if self.device == "cpu" else ["--features", self.device]
        return self.run("cargo", command, "--quiet", *features, *words)

    def leanburn(self, *words: object) -> Any:
        return self.cargo("run", "--release", "--", words[0], "--json", "--set", f"threads={self.threads}", "--device", self.device, *words[1:])

    def kernel(self, name: str) -> Row:
        return self.cargo("bench", "--bench", "kernels", "--", name, self.device)

    def steps(self, subject: str, runs: int, *settings: str) -> Row:
        """Timed steps on the planner's own plan, after one to warm up."""
        with tempfile.TemporaryDirectory() as folder:
            return self.leanburn("bench-worker", *subject.split(), "--runs", runs, "--result", f"{folder}/result", *settings)

    def peer(self, case: str, variant: str, runs: int, *options: object) -> Row:
        """A variant that does not fit a card has failed."""
        words = [sys.executable, "reference/peer.py", case, "--variant", variant, "--runs", runs, "--device", self.device, *options]
        found = self.run(*words, may_fail=self.device != "cpu")
        return found if "failed" in found else {**found, "seconds": found["all_seconds"], "peak_rss_bytes": found["peak_rss_mib"] << 20}


def summarised(turns: list[Row]) -> Row:
    seconds = [time for turn in turns for time in turn["seconds"]]
    row = {"seconds": statistics.median(seconds), "least": min(seconds), "most": max(seconds), "runs": len(seconds)}
    for peak in ("peak_rss_bytes", "peak_device_bytes"):
        if turns[0].get(peak):
            row[peak] = max(turn[peak] for turn in turns)
    return row


def fastest_variant(peers: dict[str, list[Row]]) -> list[str]:
    """None if there is no peer."""
    return sorted(peers, key=lambda variant: summarised(peers[variant])["seconds"])[:1]
