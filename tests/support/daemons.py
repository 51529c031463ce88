"""Real daemon processes for tests to pause, kill and restart."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ckptd import launch, protocol


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.005)
    return result


def segments(pid="self"):
    """The size of each of ckptd's memfds that a process has open."""
    sizes = {}
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:ckptd-part" in os.readlink(fd):
                sizes[fd.stat().st_ino] = fd.stat().st_size
    return sizes


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Daemon:
    """`fault` names a class in faults.py, which is active while the file `switch` exists."""

    def __init__(self, socket, fault=None, arguments=()):
        self.socket = socket
        self.switch = Path(f"{socket}.fault")
        self.fired = Path(f"{socket}.fault-fired")
        self._fault = fault
        self._arguments = arguments
        self._log = Path(f"{socket}.log")
        self.start()

    def start(self):
        faults = Path(__file__).with_name("faults.py")
        program = [faults, self._fault, self.switch] if self._fault else ["-m", "ckptd"]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", *program, "--socket", self.socket, *self._arguments],
                stderr=log,
            )
        self.pid = self.process.pid
        wait_until(self._is_listening)

    def paused(self):
        return paused(self.pid)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def status(self):
        with launch.connect(self.socket) as sock:
            sock.settimeout(30)
            protocol.send(sock, protocol.AskStatus())
            with protocol.received(sock, protocol.FROM_DAEMON) as (status, _):
                return status

    def log(self):
        return self._log.read_text()

    def _is_listening(self):
        assert self.process.poll() is None, self.log()
        try:
            launch.connect(self.socket).close()
        except OSError:
            return False
        return True
