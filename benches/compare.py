"""Time leanburn beside its peers, in turns, and write benches/results.json and the docs' tables from it.

    python benches/compare.py                  # every case, the Python package, and how the PPF-FoldNet step scales
    python benches/compare.py --isa avx2       # with both sides held to AVX2; it leaves the docs alone
    python benches/compare.py gan-step         # only some cases; the file keeps the other rows
    python benches/compare.py --device cuda    # on a card

It needs PyTorch, torchvision, safetensors, OpenCV and our wheel, 16 GiB of memory, and an idle machine.
Each answer is checked at the size that is timed.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import graphs
import package
from cases import CASES, GRAPHS, PPF, Case, GraphCase
from report import RESULTS, publish, tables
from runner import Row, Runner, fastest_variant, summarised

AVX2 = {"LEANBURN_ISA": "avx2", "ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
AVX2["OPENCV_CPU_DISABLE"] = "AVX512-SKX,AVX512F"


def checked(runner: Runner, case: Case, subject: str) -> list[Row]:
    """`leanburn bench` holds the planner's chunk to `plain`. It times the other strategies too, where the plot shows them."""
    chunk = runner.leanburn("summary", *subject.split())["chunk"]
    sweep = ["plain,chunked,fused", f"4,{chunk}"] if case.is_plotted and not runner.environment else ["fused", chunk]
    rows = runner.leanburn("bench", *subject.split(), "--strategies", sweep[0], "--chunks", sweep[1], "--runs", 1)["rows"]
    rows = [row for row in rows if row.get("error") is not None]
    if not rows or not all(row["error"] <= case.tolerance for row in rows):
        sys.exit(f"{case.name}: the answer is wrong, or plain could not check it: {rows}")
    return rows


def compare(runner: Runner, case: Case, rounds: int, variants: list[str]) -> Row:
    """Every variant of the peer runs once, and the fastest in every round."""
    strategies = checked(runner, case, case.subject) if case.subject else []
    ours: list[Row] = []
    peers: dict[str, list[Row]] = {variant: [] for variant in variants}
    for _ in range(rounds):
        ours.append(runner.steps(case.subject, case.runs) if case.subject else runner.kernel(case.name))
        for variant in variants:
            peers[variant].append(runner.peer(case.name, variant, case.peer_runs))
        peers = {variant: turns for variant, turns in peers.items() if "failed" not in turns[0]}
        variants = fastest_variant(peers)
    row: Row = {"ours": summarised(ours), "peers": {variant: summarised(turns) for variant, turns in peers.items()}, "strategies": strategies}
    if case.gflop:
        row["gflops"] = case.gflop / row["ours"]["seconds"]
        if runner.device == "cpu":
            row["share_of_limit"] = row["gflops"] / runner.kernel("limits")["multiply_add_gflops"]
    else:
        row["gigabytes_per_second"] = case.gigabytes / row["ours"]["seconds"]
        if runner.device == "cpu":
            pairs = (pair for turn in ours for pair in zip(turn["read_seconds"], turn["seconds"]))
            row["share_of_limit"] = statistics.median(read / seconds for read, seconds in pairs)
    return row


def scaling(runner: Runner, rounds: int) -> Row:
    """A PPF-FoldNet step. Rounds put each case beside the one that it is compared with, since machines drift."""

    def of_scan(patches: int, budget: str, steps: int) -> Row:
        with tempfile.TemporaryDirectory() as folder:
            settings = [f"train.batch={patches}", f"memory.budget={budget}", f"train.steps={steps}", f"train.out={folder}", "train.pictures=false"]
            report = runner.leanburn("train", *PPF.split(), *(word for setting in settings for word in ("--set", setting)))
        return {**report, "seconds": [report["seconds_per_step"]]}

    is_cpu = runner.device == "cpu"
    budgets = ["96MiB" if is_cpu else "1GiB", "1TiB"]
    runs = [(2048, budget, 1 if is_cpu else 10) for budget in budgets] + ([(32, "1TiB", 32), (256, "1TiB", 4)] if is_cpu else [])
    rows = [summarised(list(turns)) for turns in zip(*([of_scan(*run) for run in runs] for _ in range(rounds)))]
    found = {"budgets": dict(zip(budgets, rows))}
    if is_cpu:
        found["patches"] = {"32": rows[2], "256": rows[3], "2048": rows[1], "20480": summarised([of_scan(20_480, "1TiB", 1)])}
        pairs = [[runner.steps(f"{PPF} --input 128,1024,4", 2, "--set", f"threads={count}") for count in (1, 2)] for _ in range(3 * rounds)]
        found["threads"] = {str(count): summarised(list(turns)) for count, turns in zip((1, 2), zip(*pairs))}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases: list[Case | GraphCase] = [*CASES, *GRAPHS]
    names = [*(case.name for case in cases), "python", "scaling"]
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(names)}; or none, to write only the docs")
    parser.add_argument("--isa", choices=["native", "avx2"], default="native")
    parser.add_argument("--device", choices=["cpu", "cuda", "wgpu"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.cases) - {*names, "none"}:
        parser.error(f"there is no case {unknown.pop()}")
    chosen, runner = args.cases or names, Runner(args.device, args.threads, AVX2 if args.isa == "avx2" else {})
    results: Row = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"format": 1}
    key = args.isa if args.device == "cpu" else args.device

    def record(name: str, row: Row) -> None:
        results[key][name] = row
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")

    if chosen != ["none"]:
        device = next(found for found in runner.cargo("run", "--release", "--", "devices", "--json")["devices"] if found["device"] == args.device)
        if device["is_software"]:
            sys.exit(f"{device['name']} is no GPU, and its times would say nothing about one")
        processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip(":\t ")
        machine = {"processor": processor, "device": device["name"], "threads": args.threads, **runner.run(sys.executable, "reference/peer.py", "--about")}
        # A table must not mix the rows of two processors.
        known = results.get(key, {})
        is_same = all(known.get("machine", {}).get(field) == machine[field] for field in ("processor", "device", "threads"))
        results[key] = {**(known if is_same else {}), "machine": machine}
    for case in (case for case in cases if case.name in chosen and (args.device == "cpu" or case in CASES)):
        # Under AVX2, a variant that is natively far from the fastest is not tried again.
        known = results.get("native", {}).get(case.name, {}).get("peers", {}) if args.isa == "avx2" else {}
        near = [name for name, peer in known.items() if peer["seconds"] < 1.5 * min(other["seconds"] for other in known.values())]
        variants = [] if args.device == "wgpu" else near or case.variants
        row = compare(runner, case, args.rounds, variants) if isinstance(case, Case) else graphs.compare(runner, case, args.rounds, variants)
        record(case.name, row)
    if "python" in chosen and key == "native":
        record("python", package.compare(runner, args.rounds))
    if "scaling" in chosen and args.isa == "native":
        record("scaling", scaling(runner, args.rounds))
    print("\n\n".join(tables(results[key]).values()))
    if key == "native":
        publish(results[key])


if __name__ == "__main__":
    main()
