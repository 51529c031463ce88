"""Which daemon a client talks to, and starting a private one if there is none."""

import os
import pwd
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ckptd import __version__, protocol
from ckptd.errors import SaveError
from ckptd.format.checksums import digest

_START_SECONDS = 60


def connect(chosen: str | os.PathLike[str] | None) -> socket.socket:
    """Try once. An OSError means that no daemon listens yet; a SaveError, that none will."""
    if chosen:
        return _connect(Path(chosen))
    for path in standing_sockets():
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


def known_sockets() -> list[Path]:
    return [*standing_sockets(), *sorted(private_socket().parent.glob("*.sock"))]


def private_socket() -> Path:
    """Trainers share a private daemon only if it runs their code, sees their files, and will be
    killed no sooner than they are.
    """
    folder = Path(tempfile.gettempdir(), f"ckptd-{os.geteuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise SaveError(f"{folder} is not yours alone. Remove it, or set TMPDIR to another folder.")
    identity = [socket.gethostname(), sys.executable, __version__, protocol.__file__]
    with suppress(OSError):
        identity += [os.readlink("/proc/self/ns/mnt"), Path("/proc/self/cgroup").read_text()]
    return folder / f"{digest(ascii(identity).encode())[:16]}.sock"


def _connect(path: Path) -> socket.socket:
    sock = protocol.new_socket()
    try:
        sock.setblocking(False)
        with protocol.short_address(path) as address:
            sock.connect(address)
        # Root is systemd, listening on the daemon's behalf.
        if (uid := protocol.peer(sock)[1]) not in (os.geteuid(), 0):
            raise SaveError(f"The daemon at {path} belongs to user {uid}. Start one as yourself.")
    except BaseException:
        sock.close()
        raise
    return sock


def _start_private(path: Path) -> None:
    """Several ranks may do this at once. One daemon stays, and the others exit quietly."""
    log = path.with_suffix(".log")
    with log.open("ab") as output:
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
            raise SaveError(f"Could not start a daemon: {error} Its log is {log}.") from error
