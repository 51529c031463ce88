"""Run the benchmarks on the CPU, and write their tables and chart into docs/benchmarks.md.

    python benchmarks/report.py
    python benchmarks/report.py saves commands    # only these parts

Each run's readings are kept, so that --resume can go on after an interruption.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import summary
from cells import LOADS, OTHERS, SAVES, Cell
from slow_disk import can_make_one, slow_disk

HERE = Path(__file__).absolute().parent
PARTS = ["saves", "loads", *OTHERS]


def run(cell: Cell, kept: Path, arguments: argparse.Namespace) -> str:
    """Return its readings if `kept` is a JSON file, or else the tables that it prints."""
    if arguments.resume and kept.exists():
        return kept.read_text()
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={cell.ranks}"]
    command = [sys.executable, *launcher * (cell.ranks > 1), HERE / cell.script]
    command += [*cell.options.split(), *(["--json", kept] if kept.suffix == ".json" else [])]
    disk = slow_disk(arguments.dir, cell.disk_speed) if cell.disk_speed else None
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    environment |= {"OMP_NUM_THREADS": str(cell.threads)} if cell.threads else {}
    print(f"Running {cell.script}: {kept.stem}", flush=True)
    with disk or nullcontext(arguments.dir) as folder, kept.with_suffix(".log").open("w") as log:
        ended = subprocess.run(
            [*command, "--dir", folder],
            stdout=log,
            stderr=subprocess.STDOUT,
            env=environment,
        )
    if ended.returncode:
        sys.exit(f"That failed. See {log.name}, then go on with --resume.")
    if kept.suffix != ".json":
        kept.write_text("\n".join(re.findall(r"(?m)(?:^\|.*\n)+", Path(log.name).read_text())))
    return kept.read_text()


def run_all(cells: dict[str, Cell], folder: Path, arguments: argparse.Namespace) -> summary.Runs:
    folder.mkdir(exist_ok=True)
    runs = {}
    for name, cell in cells.items():
        if cell.disk_speed and not can_make_one():
            print(f"Leaving out {name!r}, which needs root and version 1 of cgroups.")
        else:
            runs[name] = json.loads(run(cell, folder / f"{name}.json", arguments))
    return runs


def tables_of(part: str, readings: Path, arguments: argparse.Namespace) -> dict[str, str]:
    if part in OTHERS:
        return {part: run(OTHERS[part], readings / f"{part}.md", arguments)}
    if part == "loads":
        return {"loads": summary.loads(run_all(LOADS, readings / part, arguments))}
    runs = run_all(SAVES, readings / part, arguments)
    summary.draw_chart(runs, arguments.page.with_name("lost.svg"))
    return {
        "lost": summary.lost(runs),
        "overlapped": summary.overlapped(runs),
        "durable": summary.durable(runs),
        "systems": summary.every_system(runs["gpt2"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--resume", action="store_true", help="skip runs that have readings")
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="on the disk to measure")
    parser.add_argument("--page", type=Path, default=HERE.parent / "docs" / "benchmarks.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    (readings := arguments.dir / "readings").mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or PARTS:
        for name, text in tables_of(part, readings, arguments).items():
            before, mark, rest = arguments.page.read_text().partition(f"<!-- {name} -->\n")
            after = rest[rest.index("<!-- end -->") :]
            arguments.page.write_text(f"{before}{mark}{text.strip()}\n{after}")


if __name__ == "__main__":
    main()
