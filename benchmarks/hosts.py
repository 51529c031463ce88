"""Four hosts that share only an object store: save, kill, resume, and cut one off mid-save.

sudo python benchmarks/hosts.py

Each host is a network namespace with its own daemon, and one rank under torchrun. It needs
iproute2, and `weed` on PATH.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from ckptd.catalog.listing import checkpoints
from ckptd.storage.settings import clear_environment
from network import BRIDGE_ADDRESS, INTERFACE, address, network, on_host, sent_bytes, set_link

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.buckets import BUCKET, Server
from support.daemons import wait_until

HOSTS = 4
ROOT = f"s3://{BUCKET}/run"
# What each of four hosts uploads in a save, and how much of that shows it to be under way.
SHARE_BYTES, UNDER_WAY_BYTES = 12 * 512 * 8192, 4 << 20
PATIENCE_SECONDS = 240
_ports = count(29500)


class Host:
    def __init__(self, number: int, folder: Path, stack: ExitStack) -> None:
        self._number, self._stack = number, stack
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._socket = self._folder / "ckptd.sock"
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, hosts: int, port: int, saves: int) -> None:
        self._stack.callback(self._kill)
        self._run("-m", "ckptd", "--socket", self._socket)
        wait_until(self._socket.exists)
        self._run(
            *("-m", "torch.distributed.run", f"--nnodes={hosts}", "--nproc-per-node=1"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={address(0)}:{port}", "--rdzv-id=hosts"),
            f"--rdzv-conf=is_host={int(self._number == 0)},read_timeout={PATIENCE_SECONDS}",
            f"--local-addr={address(self._number)}",
            *(Path(__file__).with_name("hosts_rank.py"), ROOT, saves),
        )

    def report(self, number: int) -> dict[str, Any] | None:
        lines = (self._folder / "out").read_text().split("\n")[:-1]
        if len(lines) > number:
            return dict(json.loads(lines[number]))
        assert all(p.poll() is None for p in self._processes), (self._folder / "log").read_text()
        return None

    def _run(self, *arguments: object) -> None:
        private = {"TMPDIR": str(self._folder), "CKPTD_SOCKET": str(self._socket)}
        environment = {**os.environ, **private, "GLOO_SOCKET_IFNAME": INTERFACE}
        command = [*on_host(self._number), sys.executable, *map(str, arguments)]
        with open(self._folder / "out", "a") as out, open(self._folder / "log", "a") as log:
            self._processes.append(
                subprocess.Popen(command, env=environment, stdout=out, stderr=log)
            )

    def _kill(self) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(process.pid).children(recursive=True)
                process.kill()
                for child in children:
                    child.kill()
            process.wait()


@contextmanager
def launch(folder: Path, size: int, saves: int) -> Iterator[list[Host]]:
    """On leaving, every daemon and rank is killed."""
    with ExitStack() as stack:
        hosts, port = [Host(number, folder, stack) for number in range(size)], next(_ports)
        for host in hosts:
            host.start(size, port, saves)
        yield hosts


def expect(hosts: list[Host], number: int, **facts: Any) -> list[dict[str, Any]]:
    """Wait for every rank's report of that number, and check it."""
    found = [wait_until(lambda h=host: h.report(number), PATIENCE_SECONDS) for host in hosts]
    assert all(facts.items() <= each.items() for each in found), (facts, found)
    return found


def wait_for_upload(host: int, beyond: int) -> None:
    wait_until(lambda: sent_bytes(host) > beyond + UNDER_WAY_BYTES, PATIENCE_SECONDS)


def check_root(steps: list[int]) -> None:
    assert [checkpoint.step for checkpoint in checkpoints(ROOT)] == steps
    verify = [sys.executable, "-m", "ckptd_cli", "verify", ROOT]
    subprocess.run(verify, check=True, stdout=subprocess.DEVNULL)


def save_and_kill(folder: Path) -> None:
    with launch(folder, HOSTS, saves=2) as hosts:
        expect(hosts, 0, resumed=0)
        expect(hosts[-1:], 1, saved=1)
        wait_for_upload(HOSTS - 1, SHARE_BYTES)
    check_root([1])
    print(f"{HOSTS} hosts saved step 1, and were killed as they uploaded step 2.")


def resume_and_cut(folder: Path) -> None:
    victim = HOSTS - 1
    before = sent_bytes(victim)
    with launch(folder, HOSTS, saves=1) as hosts:
        wait_for_upload(victim, before)
        set_link(victim, "down")
        cut = time.monotonic()
        expect(hosts, 0, resumed=1, exact=True)
        print(f"{HOSTS} hosts resumed step 1 exactly. Host {victim} was cut off in the next save.")
        for who, some in [("the others", hosts[:victim]), (f"host {victim}", hosts[victim:])]:
            reason = expect(some, 1, failed=2)[0]["reason"]
            print(f"After {time.monotonic() - cut:.0f} s it had failed on {who}: {reason}")
    check_root([1])


def reshard(folder: Path) -> None:
    with launch(folder, HOSTS - 1, saves=1) as hosts:
        expect(hosts, 0, resumed=1, exact=True)
        expect(hosts, 1, saved=2)
    check_root([1, 2])
    print(f"The other {HOSTS - 1} resumed step 1 resharded, and saved step 2. Both verify.")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that it still cleans up.
    with tempfile.TemporaryDirectory() as folder, network(HOSTS), ExitStack() as stack:
        stack.callback((server := Server("seaweedfs", Path(folder), BRIDGE_ADDRESS)).stop)
        clear_environment()
        os.environ.update(server.environment, CKPTD_REQUEST_SECONDS="10")
        for act in (save_and_kill, resume_and_cut, reshard):
            act(Path(folder))


if __name__ == "__main__":
    main()
