"""From the readings of many runs to the tables and the chart that compare them."""

from pathlib import Path
from statistics import median
from typing import Any

from measure import in_ms, quartiles, table
from stall import Result, rows_of

# By cell: what its script wrote with --json.
Runs = dict[str, dict[str, Any]]


def _best(run: dict[str, Any], column: str, **traits: bool) -> tuple[str, list[float]]:
    peers = {
        name: system[column]
        for name, system in run["systems"].items()
        if system["kind"] == "peer" and traits.items() <= system.items()
    }
    return min(peers.items(), key=lambda peer: median(peer[1]), default=("", []))


def _versus(peer: tuple[str, list[float]], ours: list[float]) -> list[str]:
    name, seconds = peer
    return [f"{in_ms(seconds)}, `{name}`", _ratio(seconds, ours)] if seconds else ["", ""]


def _ratio(seconds: list[float], against: list[float]) -> str:
    return f"{median(seconds) / median(against):.1f}x" if median(against) > 0 else "in the noise"


def _floor(run: dict[str, Any]) -> float:
    return sum(median(run["systems"][name]["lost"]) for name in ("bare-copy", "bare-disk"))


def lost(runs: Runs) -> str:
    rows = []
    for name, run in runs.items():
        ours = run["systems"]["ckptd"]["lost"]
        size = f"{run['setting']['bytes'] / 1e9:.2f}"
        versus = _versus(_best(run, "lost", overlaps=False), ours)
        any_kind = _ratio(_best(run, "lost")[1], ours)
        rows.append([name, size, in_ms(ours), *versus, any_kind, f"{_floor(run) * 1000:.0f}"])
    headings = ["Cell", "GB", "ckptd, ms", "Best blocking peer, ms", "Ratio"]
    return table([*headings, "Best of any kind", "Floor, ms"], rows)


def overlapped(runs: Runs) -> str:
    rows = []
    for name, run in runs.items():
        ours = run["systems"]["ckptd-overlap"]["lost"]
        versus = _versus(_best(run, "lost", overlaps=True), ours)
        rows.append([name, in_ms(ours), *versus, _ratio(_best(run, "lost")[1], ours)])
    headings = ["Cell", "`overlap=True`, ms", "Best overlapped peer, ms", "Ratio"]
    return table([*headings, "Best of any kind"], rows)


def durable(runs: Runs) -> str:
    rows = []
    for name, run in runs.items():
        ours, disk = (run["systems"][each]["durable"] for each in ("ckptd", "bare-disk"))
        versus = _versus(_best(run, "durable", reshards=True), ours)
        rows.append([name, in_ms(ours), *versus, _ratio(ours, disk)])
    return table(
        ["Cell", "ckptd, ms", "Best peer that reshards, ms", "Ratio", "Against the bare disk"], rows
    )


def loads(runs: Runs) -> str:
    rows = []
    for name, run in runs.items():
        ours, disk = (run["systems"][each] for each in ("ckptd", "bare-disk"))
        versus = _versus(_best(run, "seconds", reshards=True), ours["seconds"])
        others = _versus(_best(run, "seconds", reshards=False), ours["seconds"])[1]
        limits = _ratio(ours["seconds"], disk["seconds"]), f"{ours['extra_bytes'] / 1e6:.0f}"
        rows.append([name, in_ms(ours["seconds"]), *versus, others, *limits])
    headings = ["Cell", "ckptd, ms", "Best peer that reshards, ms", "Ratio", "Best that cannot"]
    return table([*headings, "Against the bare disk", "Extra memory, MB"], rows)


def every_system(run: dict[str, Any]) -> str:
    return table(*rows_of({name: Result(**each) for name, each in run["systems"].items()}))


def draw_chart(runs: Runs, path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ckptd", "font.size": 10})
    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.36 * len(runs)), layout="constrained")
    series = {
        "ckptd": ("#0b6bcb", [run["systems"]["ckptd"]["lost"] for run in runs.values()]),
        "best peer of any kind": ("#a8a8a8", [_best(run, "lost")[1] for run in runs.values()]),
    }
    for number, (label, (colour, cells)) in enumerate(series.items()):
        low, middle, high = zip(*(quartiles([s * 1000 for s in c]) for c in cells), strict=True)
        places = [row + 0.4 * number - 0.2 for row in range(len(runs))]
        axes.barh(places, middle, 0.38, color=colour, label=label)
        axes.hlines(places, low, high, color="black", linewidth=0.8)
    for row, (ours, peer) in enumerate(zip(*(cells for _, cells in series.values()), strict=True)):
        end = max(quartiles(peer)[2], quartiles(ours)[2]) * 1000
        axes.annotate(_ratio(peer, ours), (end, row), (6, -4), textcoords="offset points")
    axes.set_yticks(range(len(runs)), list(runs))
    axes.set_ylim(len(runs) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.set_xlabel("Training time lost for each checkpoint, ms (median and quartiles)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})
