"""Times a model from a .pt2 file in each of its budgets, in turns with its peer."""

import sys
import tempfile

from cases import PPF, GraphCase
from runner import Row, Runner, fastest_variant, summarised

SGD = "--set optimizer.kind=sgd --set optimizer.momentum=0.9"


def peer_turn(runner: Runner, case: GraphCase, variant: str) -> Row:
    if variant == "zoo":
        return runner.steps(f"{PPF} --input {case.shape}", case.runs)
    return runner.peer(case.peer, variant, case.runs)


def compare(runner: Runner, case: GraphCase, rounds: int, variants: list[str]) -> Row:
    """Every variant of the peer runs once, and the fastest in every round. A budget that is a number is a share of its peak."""
    peers: dict[str, list[Row]] = {variant: [] for variant in variants}
    ours: dict[str, list[Row]] = {}
    with tempfile.TemporaryDirectory() as folder:
        counted = runner.run(sys.executable, "reference/export.py", case.peer, f"{folder}/net.pt2")["multiply_adds"]
        subject = f"{folder}/net.pt2 --input {case.shape} --set model.loss={case.loss} {SGD if case.loss == 'cross-entropy' else ''}"
        for _ in range(rounds):
            for variant in variants:
                peers[variant].append(peer_turn(runner, case, variant))
            variants = fastest_variant(peers)
            peak = peers[variants[0]][0]["peak_rss_bytes"]
            for budget in list(ours) or [budget if isinstance(budget, str) else f"{int(budget * peak) >> 20}MiB" for budget in case.budgets]:
                ours.setdefault(budget, []).append(runner.steps(subject, case.runs, "--set", f"memory.budget={budget}"))
    words = [*case.check.split(), "--input", case.shape, "--budgets", ",".join(ours)]
    errors = runner.run(sys.executable, "reference/user_parity.py", *words)
    gflop = case.gflop or 2e-9 * counted * int(case.shape.partition(",")[0])
    limit = runner.kernel("limits")["multiply_add_gflops"]
    budgets = {}
    for budget, turns in ours.items():
        row = summarised(turns)
        budgets[budget] = {**row, "arithmetic": turns[0]["effort"]["arithmetic"], "share_of_limit": gflop / row["seconds"] / limit, "error": errors[budget]}
    return {"budgets": budgets, "peers": {variant: summarised(turns) for variant, turns in peers.items()}, "jolted_error": errors["jolted"]}
