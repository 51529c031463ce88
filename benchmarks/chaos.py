"""SIGKILL trainers and daemons at random on two simulated nodes, and check every promise after.

python benchmarks/chaos.py --kills 1000 --seed 0

The seed fixes the victims and the pauses. Where in a save each kill lands is up to the scheduler.
"""

import argparse
import ctypes
import logging
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from multiprocessing import connection, forkserver, resource_tracker
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from ckptd.catalog import recovery
from ckptd.catalog.listing import entries
from ckptd.storage import open_storage
from ckptd_client import CheckpointError, Client, NotFoundError, PerRank, Save, Sharded, read

RANKS = (0, 1)
ROWS, COLUMNS = 16, 1024
SAVE_TIMEOUT_SECONDS = 10
HANG_SECONDS = 60
VIOLATIONS = ("torn", "lost", "failed", "hung", "left over")
# How many trainers and how many daemons die together, and how often.
VICTIMS = {(1, 0): 7, (0, 1): 7, (1, 1): 3, (0, 2): 1, (2, 1): 1, (2, 2): 1}
NAMINGS = ({}, {"name": "last"}, {"name": "last", "overwrite": True})
_PR_SET_CHILD_SUBREAPER = 36

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["ckptd_client", "torch.distributed.tensor"])


class Stamp(NamedTuple):
    """Decides every value saved. A step may be saved by several launches, which must not mix."""

    launch: int
    step: int


def weight_at(stamp: Stamp) -> torch.Tensor:
    positions = torch.arange(len(RANKS) * ROWS * COLUMNS).view(-1, COLUMNS)
    return positions + (stamp.launch << 44) + (stamp.step << 20)


def state_at(stamp: Stamp, rank: int) -> dict[str, Any]:
    weight = weight_at(stamp)
    rows = weight[rank * ROWS : (rank + 1) * ROWS]
    return {
        "model": {"weight": Sharded(weight.shape, [((rank * ROWS, 0), rows)])},
        "moments": {"own": PerRank(-rows)},
        "cursor": PerRank([*stamp, rank]),
    }


def holds(saved: dict[str, Any], stamp: Stamp, rank: int) -> bool:
    weight = weight_at(stamp)
    return (
        saved["cursor"] == [*stamp, rank]
        and saved["model"]["weight"].equal(weight)
        and saved["moments"]["own"].equal(-weight[rank * ROWS : (rank + 1) * ROWS])
    )


def resume(client: Client, rank: int, pipe: connection.Connection) -> int:
    rows, own = (torch.zeros(ROWS, COLUMNS, dtype=torch.int64) for _ in range(2))
    state = {
        "model": {"weight": Sharded((len(RANKS) * ROWS, COLUMNS), [((rank * ROWS, 0), rows)])},
        "moments": {"own": PerRank(own)},
        "cursor": None,
    }
    stamp = Stamp(0, 0)
    if report := client.resume(state):
        stamp = Stamp(state["cursor"][0], report.step)
        expected = weight_at(stamp)[rank * ROWS : (rank + 1) * ROWS]
        is_right = rows.equal(expected) and own.equal(-expected)
        if report.skipped or not is_right or state["cursor"] != [*stamp, rank]:
            pipe.send(("torn", f"rank {rank} resumed wrongly: {report}"))
    pipe.send(("resumed", stamp))
    return stamp.step


def train(rank: int, launch: int, folder: Path, hurry: float, pipe: connection.Connection) -> None:
    """Resume, then save at every step until told to stop, and report it all down `pipe`."""

    def report(save: Save) -> None:
        error = save.exception()
        pipe.send(("failed", str(error)) if error else ("acknowledged", Stamp(launch, save.step)))

    torch.set_num_threads(1)
    logging.getLogger("ckptd").setLevel(logging.CRITICAL)
    # Most kills leave an unfinished save, and watching those would take nearly all of the run.
    recovery._QUIET_SECONDS /= hurry
    recovery._STALE_SECONDS /= hurry
    try:
        store = f"file://{folder}/store-{launch}"
        dist.init_process_group("gloo", store, world_size=len(RANKS), rank=rank)
        options = {"socket": folder / f"{rank}.sock", "timeout": SAVE_TIMEOUT_SECONDS}
        with Client(folder / "root", keep_last=1 + launch % 2, **options) as client:
            previous = None
            for step in count(resume(client, rank, pipe) + 1):
                dist.all_reduce(must_stop := torch.tensor(int(pipe.poll())))
                if must_stop:
                    break
                pipe.send(("began", step))
                state = state_at(Stamp(launch, step), rank)
                naming = NAMINGS[step // 5 % len(NAMINGS)]
                save = client.save_async(step, state, metrics={"launch": launch}, **naming)
                save.add_done_callback(report)
                if previous:
                    previous.exception()
                previous = save
    except Exception:
        pipe.send(("failed", traceback.format_exc()))


class HangError(Exception):
    """Nothing more can be learned from this run."""


class Cluster:
    """Two nodes, each with a daemon and a trainer, and all that the trainers have reported."""

    def __init__(self, folder: Path, hurry: float) -> None:
        self.figures: Counter[str] = Counter()
        self._folder = folder
        self._hurry = hurry
        self._daemons: dict[int, subprocess.Popen[bytes]] = {}
        self._trainers: dict[int, multiprocessing.process.BaseProcess] = {}
        self._pipes: dict[connection.Connection, int] = {}
        self._launch = 0
        self._acknowledged = Stamp(0, 0)

    def violation(self, kind: str, detail: str) -> None:
        self.figures[kind] += 1
        print(f"after kill {self.figures['kills']}: {kind}: {detail}", file=sys.stderr)

    def start_missing(self) -> None:
        for rank in set(RANKS) - set(self._daemons):
            command = [sys.executable, "-P", "-m", "ckptd", "--socket", f"{rank}.sock"]
            with (self._folder / "daemons.log").open("a") as log:
                self._daemons[rank] = subprocess.Popen(command, cwd=self._folder, stderr=log)
        if self._trainers:
            return
        self._launch += 1
        self._floor, self._resumed = self._acknowledged, set()
        self._began, self._ended = dict.fromkeys(RANKS, 0), dict.fromkeys(RANKS, 0)
        for rank in RANKS:
            ours, theirs = _context.Pipe()
            arguments = (rank, self._launch, self._folder, self._hurry, theirs)
            self._trainers[rank] = _context.Process(target=train, args=arguments)
            self._trainers[rank].start()
            self._pipes[ours] = rank
            theirs.close()

    def await_progress(self) -> None:
        """Until a save that has yet to begin has resolved on both ranks."""
        self._listen()
        begun = max(self._began.values())
        self._await("a commit", lambda: min(self._ended.values()) > begun or not self._pipes)
        if not self._pipes:
            raise HangError("the trainers have exited")

    def kill(self, trainers: list[int], daemons: list[int], launcher_seconds: float) -> None:
        self._listen()
        self.figures["kills"] += 1
        self.figures["kills with a save in flight"] += self._began != self._ended
        self.figures["kills during a start or resume"] += not any(self._began.values())
        self.figures["trainers killed, not counting peers"] += len(trainers)
        self.figures["daemons killed"] += len(daemons)
        for victim in [*map(self._trainers.get, trainers), *map(self._daemons.get, daemons)]:
            victim.kill()
        for rank in daemons:
            if (code := self._daemons.pop(rank).wait()) != -9:
                self.violation("failed", f"daemon {rank} had exited with {code}")
        if trainers:
            time.sleep(launcher_seconds)
            self._kill_trainers()

    def audit(self) -> None:
        """Read back all that is listed. Daemons that live go on committing and pruning."""
        self._listen()
        storage, latest = open_storage(self._folder / "root"), Stamp(0, 0)
        for entry in entries(storage):
            try:
                checkpoint = entry.checkpoint()
                latest = Stamp(int(checkpoint.metrics["launch"]), checkpoint.step)
                is_right = all(holds(read(checkpoint, rank=r), latest, r) for r in RANKS)
                self.figures["checkpoints read back"] += is_right
                fault = "" if is_right else f"{entry.path} does not hold {latest}"
            except NotFoundError as error:
                fault = str(error)
            except CheckpointError as error:
                self.violation("torn", str(error))
                continue
            # One that has gone, or has given up its name, since it was listed is not torn.
            if fault and entry in entries(storage):
                self.violation("torn", fault)
        if latest < self._acknowledged:
            self.violation("lost", f"the latest is {latest}, after {self._acknowledged} resolved")

    def stop(self) -> None:
        for pipe in self._pipes:
            pipe.send("stop")
        self._await("the trainers to exit", lambda: not self._pipes)
        for daemon in self._daemons.values():
            daemon.terminate()
        daemons = self._daemons.values()
        self._await("the daemons to exit", lambda: all(d.poll() is not None for d in daemons))
        log = (self._folder / "daemons.log").read_text()
        if "Traceback" in log:
            self.violation("failed", log[log.index("Traceback") :][:4000])

    def kill_all(self) -> None:
        self._kill_trainers()
        for daemon in self._daemons.values():
            daemon.kill()
            daemon.wait()

    def _kill_trainers(self) -> None:
        for trainer in self._trainers.values():
            trainer.kill()
        while self._trainers:
            self._trainers.popitem()[1].join()
        self._listen()

    def _await(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise HangError(f"waited {HANG_SECONDS} s for {what}")
            connection.wait(list(self._pipes), 0.05)
            self._listen()

    def _listen(self) -> None:
        for pipe, rank in list(self._pipes.items()):
            try:
                while pipe.poll():
                    self._note(rank, *pipe.recv())
            except (EOFError, ConnectionResetError):
                del self._pipes[pipe]
                pipe.close()

    def _note(self, rank: int, event: str, value: Any) -> None:
        if event == "began":
            self._began[rank] = value
        elif event == "acknowledged":
            self._ended[rank] = max(self._ended[rank], value.step)
            self.figures["saves acknowledged"] += value > self._acknowledged
            self._acknowledged = max(self._acknowledged, value)
        elif event == "resumed":
            self.figures["resumes"] += not self._resumed
            self._resumed.add(value)
            if len(self._resumed) > 1:
                self.violation("torn", f"the ranks resumed from {self._resumed}")
            if value < self._floor:
                self.violation("lost", f"resumed from {value}, after {self._floor} resolved")
        elif event == "torn" or self._trainers:  # A rank may well fail once its peer is killed.
            self.violation(event, value)


def wreak_havoc(cluster: Cluster, kills: int, chance: random.Random) -> None:
    cluster.start_missing()
    for _ in range(kills):
        if chance.random() < 0.85:
            cluster.await_progress()
            time.sleep(chance.uniform(0, 0.05))
        else:  # Hit the recovery from the last kill.
            time.sleep(chance.uniform(0, 0.3))
        [counts] = chance.choices(list(VICTIMS), list(VICTIMS.values()))
        trainers, daemons = (chance.sample(RANKS, number) for number in counts)
        cluster.kill(trainers, daemons, launcher_seconds=chance.uniform(0, 0.02))
        # An audit sees the root either as the kill left it, or while it is being recovered.
        for act in chance.sample([cluster.audit, cluster.start_missing], 2):
            act()
    cluster.await_progress()
    cluster.stop()
    cluster.audit()


def kill_leftovers(cluster: Cluster) -> None:
    forkserver._forkserver._stop()
    resource_tracker._resource_tracker._stop()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            cluster.violation("left over", str(process))
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="where to put the root (default: $TMPDIR)")
    parser.add_argument(
        "--hurry",
        type=float,
        default=100,
        help="divides the time for which resume watches an unfinished save (default: %(default)s)",
    )
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Orphans become our children, so none can escape the count.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    start = time.monotonic()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        cluster = Cluster(Path(folder).absolute(), arguments.hurry)
        try:
            wreak_havoc(cluster, arguments.kills, random.Random(arguments.seed))
        except HangError as error:
            cluster.violation("hung", str(error))
        finally:
            cluster.kill_all()
            kill_leftovers(cluster)
    figures = cluster.figures
    figures["seconds"] = round(time.monotonic() - start)
    for name in [*sorted(set(figures) - set(VIOLATIONS)), *VIOLATIONS]:
        print(f"{name:<40}{figures[name]:>8}")
    sys.exit(any(figures[kind] for kind in VIOLATIONS))


if __name__ == "__main__":
    main()
