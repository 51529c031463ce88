"""Which daemon a client talks to, and starting a private one if there is none."""

import logging
import os
import pwd
import re
import socket
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from ckptd import __version__, host, linux, protocol
from ckptd.errors import SaveError
from ckptd.format.checksums import digest

_START_SECONDS = 60
# Slurm gives each task of a step a cgroup: step_0/task_3 in version 1, step_0/user/task_3 in 2.
_SLURM_TASK = re.compile(r"(/step_\w+(?:/user)?)/task_\d+$", re.MULTILINE)
_OTHER_FOLDER = "Set TMPDIR to a writable folder, or start `ckptd` yourself and pass socket=."


def connect(chosen: str | os.PathLike[str] | None) -> socket.socket:
    """Try once. An OSError means that no daemon listens yet; a SaveError, that none will."""
    if chosen:
        return _connect(Path(chosen))
    for path in usable_standing_sockets():
        with suppress(OSError):
            return _connect(path)
    path = private_socket()
    with suppress(OSError):
        return _connect(path)
    _start_private(path)
    return _connect(path)


def user_socket() -> Path:
    """Where `ckptd` listens by default."""
    return Path(f"/run/user/{os.geteuid()}/ckptd.sock")


def standing_sockets() -> list[Path]:
    try:
        return [Path(f"/run/ckptd/{pwd.getpwuid(os.geteuid()).pw_name}.sock"), user_socket()]
    except KeyError:  # Containers run as users with no name.
        return [user_socket()]


def usable_standing_sockets() -> Iterator[Path]:
    """Yield those where a daemon of this user listens, and warn of any that is someone else's."""
    for path in standing_sockets():
        try:
            _connect(path).close()
        except SaveError as error:
            _warn_once(f"A standing daemon is not being used. {error}")
        except OSError:
            pass
        else:
            yield path


def known_sockets() -> list[Path]:
    """Return the sockets where this user may have a daemon. Nothing is created."""
    found = list(usable_standing_sockets())
    with suppress(OSError):
        found += sorted(_private_folder().glob("*.sock"))
    return found


def private_socket() -> Path:
    """Return the socket of this process's private daemon, and create its folder if need be.

    Trainers share a private daemon only if it runs their code, sees their files, and will be
    killed no sooner than they are. Slurm kills all the tasks of a step together.
    """
    with _explaining_tmpdir():
        folder = _private_folder()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise SaveError(f"{folder} is not yours alone. Remove it, or set TMPDIR to another folder.")
    identity = [socket.gethostname(), sys.executable, __version__, protocol.__file__]
    identity += [str(protocol.VERSION), _SLURM_TASK.sub(r"\1", host.membership())]
    with suppress(OSError):
        identity.append(os.readlink("/proc/self/ns/mnt"))
    return folder / f"{digest(ascii(identity).encode())[:16]}.sock"


def _private_folder() -> Path:
    return Path(tempfile.gettempdir(), f"ckptd-{os.geteuid()}")


@contextmanager
def _explaining_tmpdir() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SaveError(f"A private daemon has no folder: {error}. {_OTHER_FOLDER}") from error


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("ckptd").warning("%s", message)


def _connect(path: Path) -> socket.socket:
    """Connect, if the listener is this user's or root's. Root is systemd, on a daemon's behalf."""
    with protocol.short_address(path) as address:
        sock = _dial(address)
    if (uid := protocol.peer(sock)[1]) in (os.geteuid(), 0):
        return sock
    sock.close()
    if uid != int(Path("/proc/sys/kernel/overflowuid").read_text()):
        raise SaveError(f"The daemon at {path} belongs to user {uid}. Start one as yourself.")
    return _connect_if_file_is_ours(path)


def _connect_if_file_is_ours(path: Path) -> socket.socket:
    """Connect to a listener that has no uid in this user namespace, as root has none in Apptainer.

    Only this user or root can have made a socket file that is this user's.
    """
    # Both the check and the connection go through one descriptor, so the file cannot be swapped.
    fd = os.open(path, linux.O_PATH)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise SaveError(
                f"The daemon at {path} belongs to an unknown user, and its socket is not yours "
                "alone. Make it yours with mode 0600, or start a daemon as yourself."
            )
        return _dial(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)


def _dial(address: str) -> socket.socket:
    with ExitStack() as undo:
        sock = undo.enter_context(protocol.new_socket())
        sock.setblocking(False)
        sock.connect(address)
        undo.pop_all()
    return sock


def _start_private(path: Path) -> None:
    """Several ranks may do this at once. One daemon stays, and the others exit quietly."""
    log = path.with_suffix(".log")
    with _explaining_tmpdir():
        output = log.open("ab")
    with output:
        start = output.tell()
        try:
            subprocess.run(
                [sys.executable, "-P", "-m", "ckptd", "--private", "--socket", path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                timeout=_START_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError as error:
            said = log.read_bytes()[start:].decode(errors="replace").splitlines() or [str(error)]
            cause = said[-1].rstrip(".")
            raise SaveError(f"Could not start a daemon: {cause}. Its log is {log}.") from error
