"""The order of the checks, what each depends on, and how the command ends."""

import os
import secrets
import signal
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ckptd.storage import Storage
from ckptd_cli import output
from ckptd_cli.doctor import devices, report, system
from ckptd_cli.doctor.clients import Clients
from ckptd_cli.doctor.daemon import Daemon
from ckptd_cli.doctor.findings import Finding, failed, skipped
from ckptd_cli.doctor.pinning import PinningLog
from ckptd_cli.doctor.rates import check_rates
from ckptd_cli.doctor.root import WorkFolder
from ckptd_cli.doctor.round_trip import check_round_trip
from ckptd_cli.doctor.snapshots import check_snapshots
from ckptd_cli.doctor.watchdog import SIGNALS, Watchdog
from ckptd_cli.doctor.world import Check, World

# Nodes that import torch from a network filesystem can start this far apart.
_START_SECONDS = 60.0
_CLOSE_SECONDS = 1.0
_KERNEL_REMEDY = (
    "ckptd needs sealed memfds. Allow memfd_create and fcntl in the container's seccomp profile, "
    "and raise `ulimit -n` and `ulimit -f`."
)
_PROC_REMEDY = "Mount /proc and /sys/fs/cgroup in the container."
_DAEMON_REMEDY = "Run `ckptd --socket PATH` as this user, and set CKPTD_SOCKET to that path."
_FOLDER_REMEDY = "Choose a ROOT that is mounted on every node, and that this user can write to."
_BUCKET_REMEDY = "Check the bucket's name, and the endpoint and credentials in the environment."
_SHARED_REMEDY = (
    "ROOT must be the same folder, at the same path, for every rank and every daemon: one on a "
    "shared filesystem, or a bucket's URL. The daemon's log may say more."
)
_GPU_REMEDY = "Check the driver and the GPU's free memory with nvidia-smi, and look in dmesg."
_SAVE_REMEDY = (
    "Mend any failure above first. Then check the disk's quota, free memory, the daemon's log and "
    "nvidia-smi, or try a smaller --size."
)


class Options(NamedTuple):
    size: int | None
    timeout: float
    socket: Path | None
    as_json: bool


def run(root: Storage, options: Options) -> int:
    """Run every check, clean up, print the report on rank 0, and return the exit code."""
    # Twice the timeout, so that a save fails first, with its own account of why.
    watchdog = Watchdog(2 * options.timeout)
    watchdog.catch_signals()
    world = World(watchdog)
    world.connect(max(4 * options.timeout, _START_SECONDS))
    folder = WorkFolder(root, world.gather(secrets.token_hex(8))[0])
    daemon = Daemon(options.socket, options.timeout)
    clients = Clients(world, watchdog, folder, options.socket, options.timeout, options.size)
    try:
        _check_all(clients, daemon)
    finally:
        _clean_up(clients, daemon)

    # A launcher signals the other ranks as soon as one exits, which must not change their code.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    code = _conclude(world, root, options.as_json)
    if watchdog.has_stuck_threads() or not world.is_connected:
        os._exit(code)  # An orderly exit would wait for the same mount, GPU or rank.
    world.close()
    return code


def _check_all(clients: Clients, daemon: Daemon) -> None:
    world, folder, pinning = clients.world, clients.folder, PinningLog()
    world.check("python", system.check_python, "Reinstall ckptd with pip.")
    kernel = world.check("kernel", system.check_kernel, _KERNEL_REMEDY)
    world.check("limits", system.check_limits, _KERNEL_REMEDY)
    affinities = list(world.neighbours.values())
    world.check("resources", partial(system.check_resources, affinities), _PROC_REMEDY)
    answers = world.check("daemon", daemon.check, _DAEMON_REMEDY)
    remedy = _BUCKET_REMEDY if folder.storage.is_bucket else _FOLDER_REMEDY
    usable = world.check("root", folder.check_root, remedy)
    root = world.check("root", _if(usable.here, partial(folder.check_features, world.rank)), remedy)

    needed = (kernel, answers, root)
    trip = _if(all(each.everywhere for each in needed), partial(check_round_trip, clients))
    commit = world.check("commit", trip, _SHARED_REMEDY)

    for device in _find_devices(world):
        check = partial(world.check, device=str(device))
        works = check("device", partial(devices.check_device, device), _GPU_REMEDY)
        # Each rank saves alone, so what failed on another rank is no obstacle.
        race = _if(
            all(each.here for each in (*needed, works)), partial(check_snapshots, clients, device)
        )
        snapshot = check("snapshot", race, _SAVE_REMEDY)
        can_time = commit.everywhere and works.everywhere and world.is_connected
        rates = check("rates", _if(can_time, partial(check_rates, clients, device)), _SAVE_REMEDY)
        saved_from_gpu = device.type == "cuda" and (snapshot.here or rates.here)
        check("pinning", partial(pinning.check, saved_from_gpu), _GPU_REMEDY)


def _if(is_possible: bool, check: Check) -> Check:
    return check if is_possible else lambda: [skipped("It depends on a check that failed.")]


def _find_devices(world: World) -> list[torch.device]:
    found: list[torch.device] = []

    def find() -> Iterator[Finding]:
        found.extend(devices.own_devices(world))  # Starting a broken driver can hang.
        yield from ()

    world.check("device", find, _GPU_REMEDY)
    return list(found) or [devices.CPU]


def _clean_up(clients: Clients, daemon: Daemon) -> None:
    world, folder = clients.world, clients.folder

    def remove() -> Iterator[Finding]:
        folder.remove()  # First, since that cuts short any save that is still being written.
        daemon.wait_until_done_with(folder.storage.root)
        clients.watchdog.wait_for_abandoned(_CLOSE_SECONDS)
        yield from ()

    remedy = f"Delete {folder.storage.root}, if it is there."
    world.run("cleanup", remove, remedy)
    # Again, now that no rank's daemon can make a folder there.
    world.run("cleanup", folder.check_removed, remedy)


def _conclude(world: World, root: Storage, as_json: bool) -> int:
    if world.signal:
        stopped = failed(f"Stopped by {signal.Signals(world.signal).name}.", "Run it again.")
        world.run("signal", lambda: [stopped], "")
    failures = [each.finding for each in world.found if each.finding.status == "failed"]
    if world.rank == 0:
        report.show(world.found, root.root, world_size=world.size, as_json=as_json)
    elif not world.is_connected:  # Rank 0 may be gone.
        for failure in dict.fromkeys(f"{each.text} {each.remedy}" for each in failures):
            output.complain(f"rank {world.rank}: {failure}")
    sys.stdout.flush()
    world.gather(None)  # No rank exits before the report is out.
    return 128 + world.signal if world.signal else int(bool(failures))
