"""The tables and the plot that results.json becomes."""

import math
import re

from cases import CASES, FROM_PYTHON, GRAPHS, INEXACT, UNLIMITED
from runner import ROOT, Row

RESULTS = ROOT / "benches/results.json"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def time(row: Row) -> str:
    return f"{row['seconds']:#.3g}".rstrip(".")


def spread(row: Row) -> str:
    return time(row) + (f" ({row['least']:#.3g} to {row['most']:#.3g})" if row["runs"] > 1 else "")


def peak(row: Row) -> str:
    return f"{(row.get('peak_device_bytes') or row['peak_rss_bytes']) / 2**20:,.0f} MiB"


def named(case: str, variant: str) -> str:
    return variant + (", inexact" if (case, variant) in INEXACT else "")


def graph_tables(results: Row) -> dict[str, str]:
    headline, detail = [], []
    for case in (case for case in GRAPHS if case.name in results):
        row = results[case.name]
        variant, peer = min(row["peers"].items(), key=lambda peer: peer[1]["seconds"])
        fastest = "The zoo's" if variant == "zoo" else f"PyTorch, {named(case.name, variant)}"
        for budget, ours in row["budgets"].items():
            start, ratio = [case.title, "none" if budget == UNLIMITED else budget], f"{peer['seconds'] / ours['seconds']:.2f}"
            headline.append([*start, f"{time(ours)} s in {peak(ours)}", f"{fastest}: {time(peer)} s in {peak(peer)}", ratio])
            figures = [f"{ours['arithmetic']:.2f}", f"{ours['share_of_limit']:.0%}", f"{ours['error']:.0e}", f"{row['jolted_error']:.0e}"]
            detail.append([*start, spread(ours), spread(peer), *figures])
    return {
        "graphs": table(["Step", "Budget", "leanburn", "Fastest peer", "Times as fast"], headline),
        "graph_detail": table(["Step", "Budget", "Seconds", "The peer's", "Arithmetic", "Of the limit", "Error", "Jolted"], detail),
    }


def tables(results: Row) -> dict[str, str]:
    """For one machine, by the names of their marks in the docs."""
    headline, detail, peers = [], [], []
    for case in (case for case in CASES if case.name in results):
        row, ours = results[case.name], results[case.name]["ours"]
        ranked = sorted(row["peers"].items(), key=lambda peer: peer[1]["seconds"])
        peers += [[case.title, named(case.name, variant), spread(peer), peak(peer)] for variant, peer in ranked]
        ratio, fastest = "", ""
        for variant, peer in ranked[:1]:
            library = "OpenCV" if variant == "opencv" else f"PyTorch, {named(case.name, variant)}"
            ratio, fastest = f"{peer['seconds'] / ours['seconds']:.1f}", f"{library}: {time(peer)} s in {peak(peer)}"
        headline.append([case.title, f"{time(ours)} s in {peak(ours)}", fastest, ratio])
        rate = f"{row['gflops']:.0f} GFLOP/s" if "gflops" in row else f"{row['gigabytes_per_second']:.1f} GB/s"
        share = f"{row['share_of_limit']:.0%}" if "share_of_limit" in row else ""
        errors = [found["error"] for found in row["strategies"] if found["strategy"] == "fused"]
        detail.append([case.title, spread(ours), peak(ours), ratio, rate, share, f"{max(errors):.0e}" if errors else "none"])
    found = {
        "headline": table(["Case", "leanburn", "Fastest peer", "Times as fast"], headline),
        "detail": table(["Case", "Seconds", "Peak", "Times as fast", "Rate", "Of the limit", "Error"], detail),
        **graph_tables(results),
        "peers": table(["Case", "Variant", "Seconds", "Peak"], peers),
    }
    if pairs := results.get("python"):
        ratios = {name: f"{pair['python']['seconds'] / pair['native']['seconds']:.2f}" for name, pair in pairs.items()}
        rows = [[title, spread(pairs[name]["python"]), spread(pairs[name]["native"]), ratios[name]] for name, title in FROM_PYTHON.items()]
        found["python"] = table(["Case", "Seconds from Python", "From the command or Rust", "Times as long"], rows)
    if scaling := results.get("scaling"):
        runs = [(f"2,048 patches, in a budget of {budget}", 2048, row) for budget, row in scaling["budgets"].items() if budget != "1TiB"]
        sizes = scaling.get("patches", {"2048": scaling["budgets"]["1TiB"]})
        runs += [(f"{size:,} patches", size, sizes[str(size)]) for size in sorted(map(int, sizes))]
        runs += [(f"128 random patches, `threads = {count}`", 128, row) for count, row in scaling.get("threads", {}).items()]
        rows = [[name, spread(row), f"{1e3 * row['seconds'] / patches:.3g}", peak(row)] for name, patches, row in runs]
        found["scaling"] = table(["Step", "Seconds", "Milliseconds a patch", "Peak"], rows)
    return found


def plot(name: str, title: str, row: Row) -> str:
    """Time against memory, both on log scales, as SVG."""
    ours = [(found["strategy"] + ("" if found["strategy"] == "plain" else f", chunks of {found['chunk']}"), found, "#0b6bcb") for found in row["strategies"]]
    points = ours + [(f"PyTorch {named(name, variant)}", peer, "#d9531e") for variant, peer in row["peers"].items()]

    times, steps = [point["seconds"] for _, point, _ in points], [step * 10.0**power for power in range(-3, 4) for step in (1, 2, 5)]
    least, most = max(step for step in steps if step < min(times)), min(step for step in steps if step > max(times))

    def x(mebibytes: float) -> float:
        return 70 + 700 * math.log2(mebibytes / 32) / 8

    def y(seconds: float) -> float:
        return 420 - 360 * math.log(seconds / least) / math.log(most / least)

    parts = [f'<rect width="900" height="480" fill="white"/><text x="450" y="30" font-size="18" text-anchor="middle">{title}</text>']
    for size in (32 << power for power in range(9)):
        parts.append(f'<path d="M{x(size):.0f} 60V420" stroke="#ddd"/><text x="{x(size):.0f}" y="440" text-anchor="middle">{size:,}</text>')
    for seconds in (step for step in steps if least <= step <= most):
        parts.append(f'<path d="M70 {y(seconds):.0f}H770" stroke="#ddd"/><text x="60" y="{y(seconds) + 4:.0f}" text-anchor="end">{seconds:g} s</text>')
    parts.append('<text x="420" y="466" text-anchor="middle">peak RSS in MiB</text>')
    labels: list[tuple[float, float]] = []
    for label, point, colour in sorted(points, key=lambda point: -point[1]["seconds"]):
        left, top = x(point["peak_rss_bytes"] / 2**20), y(point["seconds"])
        line = max([top, *(other + 15 for start, other in labels if abs(start - left) < 170)])
        labels.append((left, line))
        parts.append(f'<g fill="{colour}"><circle cx="{left:.0f}" cy="{top:.0f}" r="5"/><text x="{left + 10:.0f}" y="{line + 4:.0f}">{label}</text></g>')
    return '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 480" font-family="sans-serif" font-size="13">\n' + "\n".join(parts) + "\n</svg>\n"


def publish(native: Row) -> None:
    """Rewrites what lies between each `<!-- NAME -->` and `<!-- end -->` in the docs."""
    blocks = tables(native)
    blocks["import"] = f"PyTorch {native['machine']['torch']} takes {native['machine']['import_rss_bytes'] / 2**20:.0f} MiB of each peer's peak just to import."
    for page in (ROOT / "README.md", ROOT / "docs/performance.md"):
        marked = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
        page.write_text(re.sub(marked, lambda mark: f"{mark[1]}\n{blocks.get(mark[2], '')}\n\n{mark[3]}", page.read_text(), flags=re.DOTALL))
    for case in (case for case in CASES if case.is_plotted and case.name in native):
        (ROOT / "docs/bench.svg").write_text(plot(case.name, case.title, native[case.name]))
