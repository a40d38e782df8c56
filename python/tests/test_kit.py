"""How benches/kit.py shares its time among its parts, which are shell commands here."""

import json
import math
import time

from kit import Kit


def results(kit):
    return [(row["name"], row["result"]) for row in map(json.loads, kit.results.read_text().splitlines())]


def test_a_check_that_takes_too_long_is_run_again_after_the_others(tmp_path):
    kit = Kit("cuda", time.monotonic() + 600, 0.1, tmp_path / "results.jsonl", tmp_path)
    kit.check({"slow": ["sh", "-c", "test -e compiled || sleep 600"]})
    (tmp_path / "compiled").touch()
    kit.record("a benchmark", {"result": "passed"})
    kit.check_postponed()
    assert results(kit) == [("a benchmark", "passed"), ("slow", "passed")]


def test_a_check_that_hangs_is_out_of_time_at_the_deadline(tmp_path):
    kit = Kit("cuda", time.monotonic() + 0.3, 0.1, tmp_path / "results.jsonl", tmp_path)
    kit.check({"hangs": ["sh", "-c", "sleep 600 & sleep 600"]})
    kit.check_postponed()
    assert results(kit) == [("hangs", "out of time")]


def test_checks_side_by_side_each_get_their_line(tmp_path, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 32)
    kit = Kit("cuda", time.monotonic() + 600, math.inf, tmp_path / "results.jsonl", tmp_path)
    kit.check({f"{index:03}": ["sh", "-c", f"exit {index % 2}"] for index in range(200)})
    assert sorted(results(kit)) == [(f"{index:03}", "FAILED" if index % 2 else "passed") for index in range(200)]
