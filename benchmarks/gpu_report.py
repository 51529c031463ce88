"""From the readings of the GPU benchmarks to their tables, and to the report of `make gpu`."""

from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

from measure import table, with_quartiles

# What a script wrote with --json: its setting, and lists of readings for each system.
Readings = dict[str, Any]
FROM_MEMORY = "ckptd, from the daemon's memory"
FROM_STORAGE = "ckptd, from storage"
DCP_LOAD = "dcp.load, from storage"

_MOST_LOST_MS, _MOST_LOST_MS_PER_GB = 5, 1.5
_LEAST_GAIN_OVER_DCP = 5
_LEAST_DRAIN_GB_PER_S = 45
_LEAST_LOAD_GB_PER_S = 30
_WINDOWS = ("short", "whole")
_LOG_LINES, _LOG_WIDTH = 30, 160
_TITLES = {
    "tests": "Tests",
    "stall": "Training time lost",
    "full": "Training time lost on a nearly full device",
    "fsdp": "Training time lost under FSDP2",
    "drain": "Drain",
    "load": "Load",
}
_SIMULATED = (
    "**This GPU is simulated. The report shows only that every step runs: "
    "no figure in it is a measurement of real hardware.**"
)
_LEGEND = (
    "Figures are medians, with quartiles in brackets. The short window lasts from the call until "
    "the step after staging has ended, and the whole window until the save is durable. A loss "
    "within the spread of the plain steps, times the steps in its window, is noise."
)


class Outcome(NamedTuple):
    failure: str | None
    seconds: float
    output: str
    # A step that failed may still have some.
    readings: Readings | None


def lost(system: dict[str, Any], window: str) -> float:
    """Return the median loss for ratios and targets, which noise must not flatter.

    A window loses at least what the call takes, and the whole window what the short one loses.
    """
    columns = ("blocked", *_WINDOWS[: _WINDOWS.index(window) + 1])
    return max(median(system[column]) for column in columns)


def gain_over_dcp(system: dict[str, Any], peers: Readings | None, window: str) -> float | None:
    """Return what the best mode of DCP loses in this window, over what the system loses."""
    systems = peers["systems"] if peers else {}
    losses = [lost(peer, window) for name, peer in systems.items() if name.startswith("dcp-")]
    return min(losses) / lost(system, window) if losses else None


def stall(readings: Readings, peers: Readings | None = None) -> str:
    """`peers` is the run that has DCP's readings, if it is another."""
    rows = []
    for name, system in readings["systems"].items():
        gains = [gain_over_dcp(system, peers or readings, window) for window in _WINDOWS]
        has_gains = system["kind"] == "ckptd" and all(gains)
        rows.append(
            [
                name,
                str(len(system["short"])),
                *(_ms(system[window]) for window in _WINDOWS),
                " / ".join(f"{gain:.1f}x" for gain in gains) if has_gains else "",
                " / ".join(f"{median(system[f'{window}_steps']):.0f}" for window in _WINDOWS),
                _ms(system["plain_steps"]),
                f"{median(system['blocked']) * 1000:.1f}",
                f"{median(system['durable']):.2f}",
                f"{median(system['scratch_bytes']) / 1e9:.2f}",
            ]
        )
    headings = ["System", "Rounds", "Lost, short, ms", "Lost, whole, ms"]
    headings += ["Best DCP over this, short / whole", "Steps, short / whole", "Plain step, ms"]
    headings += ["Blocked, ms", "Durable, s", "Scratch, GB"]
    free = readings["setting"]["free_bytes"] / 1e9
    about = f"{_state(readings)} Training leaves {free:.1f} GB of the device free."
    return f"{about}\n\n{table(headings, rows)}"


def drain(readings: Readings) -> str:
    setting, columns = readings["setting"], ("capture", "slowest_item")
    rows = [
        [*_rate_cells(readings, name), *(_ms(way[c]) if c in way else "" for c in columns)]
        for name, way in readings["systems"].items()
    ]
    headings = ["Way", "Rounds", "Drain, ms", "GB/s", "Call and capture, ms", "Slowest item(), ms"]
    return (
        f"{_state(readings)} `prepare` takes {setting['prepare']:.1f} s, and `item()` with no "
        f"drain {setting['quiet_item'] * 1000:.2f} ms.\n\n{table(headings, rows)}"
    )


def load(readings: Readings) -> str:
    ways = {name: median(way["seconds"]) for name, way in readings["systems"].items()}
    rows = [
        [
            *_rate_cells(readings, name),
            f"{ways[DCP_LOAD] / seconds:.1f}x" if DCP_LOAD in ways else "",
        ]
        for name, seconds in ways.items()
    ]
    headings = ["Way", "Rounds", "Load, ms", "GB/s", "dcp.load over this"]
    return f"{_state(readings)} Storage is read with a cold cache.\n\n{table(headings, rows)}"


def page(hardware: dict[str, Any], outcomes: dict[str, Outcome | None]) -> str:
    """`outcomes` has None for each step that is yet to run."""
    is_simulated = "simulated" in hardware["gpu"].lower()
    ended = {name: outcome for name, outcome in outcomes.items() if outcome}
    runs = {name: outcome.readings for name, outcome in ended.items() if outcome.readings}
    verdicts = {True: "yes", False: "**no**", None: ""}
    targets = [
        [*cells, "simulated" if is_simulated else verdicts[is_met]]
        for *cells, is_met in _targets(runs)
    ]
    steps = [
        [name, outcome.failure or "passed", f"{outcome.seconds:.0f}"]
        if outcome
        else [name, "not finished", ""]
        for name, outcome in outcomes.items()
    ]
    blocks = [
        "# ckptd on a GPU",
        *[_SIMULATED] * is_simulated,
        "{gpus} x {gpu}, {cores} cores of {cpu}, torch {torch}, Python {python}.".format(
            **hardware
        ),
        table(["Step", "Result", "Seconds"], steps),
        _LEGEND,
        "## Targets",
        table(["What", "Target", "Result", "Met"], targets),
    ]
    for name, outcome in ended.items():
        blocks += [f"## {_TITLES[name]}", *_section(name, outcome, runs)]
    return "\n\n".join(blocks) + "\n"


def _section(name: str, outcome: Outcome, runs: dict[str, Readings]) -> Iterator[str]:
    lines = [line[:_LOG_WIDTH] for line in outcome.output.splitlines() if line.strip()]
    if name in ("drain", "load") and name in runs:
        yield (drain if name == "drain" else load)(runs[name])
    elif name in runs:
        yield stall(runs[name], _dcp_run(name, runs))
    if skipped := [line for line in lines if line.startswith("Skipping ")]:
        yield " ".join(skipped)
    if outcome.failure:
        yield f"**This step {outcome.failure}.** Its log ends:"
        yield "\n".join(f"    {line}" for line in lines[-_LOG_LINES:])
    elif name == "tests":
        yield lines[-1]


def _dcp_run(name: str, runs: dict[str, Readings]) -> Readings | None:
    """DCP takes no device memory, so it is not measured again on a nearly full device."""
    return runs.get("stall" if name == "full" else name)


def _targets(runs: dict[str, Readings]) -> Iterator[tuple[str, str, str, bool | None]]:
    """Yield what is measured, its target, the result, and whether that meets the target."""

    def compare(what: str, value: float | None, sign: str, bound: float, unit: str) -> Any:
        target = f"{'at most' if sign == '<' else 'at least'} {bound:.3g}{unit}"
        if value is None:
            return what, target, "not measured", None
        return what, target, f"{value:.1f}{unit}", value <= bound if sign == "<" else value >= bound

    for step, name, case in (
        ("stall", "ckptd", "with room for scratch"),
        ("full", "ckptd-overlap", "with `overlap`, nearly full"),
        ("fsdp", "ckptd", "under FSDP2"),
    ):
        if step in runs and (system := runs[step]["systems"].get(name)):
            setting = runs[step]["setting"]
            most = _MOST_LOST_MS + _MOST_LOST_MS_PER_GB * setting["bytes"] / setting["ranks"] / 1e9
            for window in _WINDOWS:
                what = f"{case}, {window} window"
                gain = gain_over_dcp(system, _dcp_run(step, runs), window)
                yield compare(f"Lost {what}", lost(system, window) * 1000, "<", most, " ms")
                yield compare(f"Best DCP over ckptd {what}", gain, ">", _LEAST_GAIN_OVER_DCP, "x")
    for step, prefix, least in (
        ("drain", "ckptd", _LEAST_DRAIN_GB_PER_S),
        ("load", FROM_MEMORY, _LEAST_LOAD_GB_PER_S),
    ):
        for name in runs[step]["systems"] if step in runs else ():
            if name.startswith(prefix):
                what = _TITLES[step] + name.removeprefix("ckptd,")
                yield compare(what, median(_rates(runs[step], name)), ">", least, " GB/s")


def _state(readings: Readings) -> str:
    setting = readings["setting"]
    ranks = f"{setting['ranks']} rank{'s' * (setting['ranks'] > 1)}"
    size = f"{setting['bytes'] / 1e9:.2f} GB in {setting['tensors']:,} tensors"
    return f"`{setting['shape']}`: {size}, on {ranks}."


def _rates(readings: Readings, name: str) -> list[float]:
    nbytes = readings["setting"]["bytes"]
    return [nbytes / seconds / 1e9 for seconds in readings["systems"][name]["seconds"]]


def _rate_cells(readings: Readings, name: str) -> list[str]:
    seconds = readings["systems"][name]["seconds"]
    return [name, str(len(seconds)), _ms(seconds), _figure(_rates(readings, name))]


def _ms(seconds: list[float]) -> str:
    return _figure([value * 1000 for value in seconds])


def _figure(values: list[float]) -> str:
    return with_quartiles(values, 1) if len(values) > 1 else f"{values[0]:.1f}"
