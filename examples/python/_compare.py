"""Runs two ways of doing the same work, each in a process of its own, and prints their times and peaks."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

# Sets the work up, and returns what is timed. That returns a figure which both ways should agree on.
Way = Callable[[], Callable[[], float]]


def measure(way: Way) -> tuple[float, float, float]:
    work = way()
    result = work()
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return result, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def compare(figure: str, pytorch: Way, leanburn: Way) -> None:
    results = []
    for name, way in (("PyTorch", pytorch), ("leanburn", leanburn)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result, seconds, peak = process.submit(measure, way).result()
        print(f"{name:9} {seconds:7.3f} s   peak RSS {peak:6,.0f} MiB   {figure} {result:.6g}")
        results.append(result)
    if not abs(results[0] - results[1]) <= 1e-3 * abs(results[0]):
        sys.exit("The two results differ.")
