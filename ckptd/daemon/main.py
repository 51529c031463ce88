"""The `ckptd` command: arguments, the listening socket, and the life of the process."""

import argparse
import fcntl
import gc
import logging
import math
import os
import resource
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvloop

from ckptd import __version__, host, launch, protocol
from ckptd.daemon import systemd, workers
from ckptd.daemon.node import Node
from ckptd.daemon.server import Server
from ckptd.storage import PosixStorage
from ckptd.storage.settings import clear_environment

# Long enough for a restarted trainer to find its daemon, short enough not to be in the way.
_PRIVATE_IDLE_SECONDS = 5.0
_KEEP_SECONDS = 300
_MOST_THREADS = 1024


def main(storage_type: type[PosixStorage] = PosixStorage) -> None:
    arguments = _parser().parse_args()
    if arguments.private and arguments.metrics_port is not None:
        sys.exit("ckptd: a private daemon serves no metrics. Leave out --private.")
    path = Path(arguments.socket).absolute()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s ckptd[%(process)d] %(message)s")
    passed = systemd.passed_socket()
    if passed and passed.type != socket.SOCK_SEQPACKET:
        sys.exit("ckptd: the socket unit must use ListenSequentialPacket=")
    try:
        listener = passed or _listen(path)
        bound = None if passed else path.lstat()
    except BlockingIOError:
        sys.exit(0 if arguments.private else f"ckptd: another daemon already serves {path}")
    except OSError as error:
        sys.exit(f"ckptd: cannot listen on {path}: {error}. Choose another path with --socket.")
    # The parent's exit tells the client that the socket is ready, and takes the daemon out of
    # reach of launchers that kill a trainer's descendants.
    if arguments.private and os.fork():
        os._exit(0)
    os.chdir("/")
    clear_environment()
    os.umask(0)  # Each client's own umask is applied to its files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    threads = arguments.write_threads, arguments.hash_threads
    node = Node(storage_type, arguments.keep_seconds, workers.Workers(*threads))
    logging.info(
        "version %s listening on %s, with %d write threads and %d hash threads",
        *(__version__, passed.getsockname() if passed else path, *threads),
    )
    gc.freeze()  # Each full collection would otherwise go through every module again.
    idle_seconds = _PRIVATE_IDLE_SECONDS if arguments.private else None
    try:
        if arguments.metrics_port is not None:
            _serve_metrics(node, arguments.metrics_host, arguments.metrics_port)
        uvloop.run(Server(listener, node, idle_seconds).run())
    finally:
        with suppress(OSError):
            # If its folder was deleted meanwhile, the socket there now is another daemon's.
            if bound and os.path.samestat(bound, path.lstat()):
                path.unlink()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ckptd",
        description="Write and commit the checkpoints that this user's trainers hand over. "
        "On SIGTERM or SIGINT, finish the saves in flight and exit.",
    )
    parser.add_argument(
        "--socket",
        metavar="PATH",
        default=os.environ.get("CKPTD_SOCKET") or launch.user_socket(),
        help="where to listen (default: $CKPTD_SOCKET, else %(default)s)",
    )
    parser.add_argument(
        "--private", action="store_true", help="go into the background, and exit when idle"
    )
    parser.add_argument(
        "--keep-seconds",
        metavar="S",
        type=_seconds,
        default=os.environ.get("CKPTD_KEEP_SECONDS") or _KEEP_SECONDS,
        help="how long a dead trainer's last checkpoint stays in memory for its restart; 0 for "
        "not at all (default: $CKPTD_KEEP_SECONDS, else %(default)s)",
    )
    cores = host.cores()
    for verb, default in [("write", workers.write_threads), ("hash", workers.hash_threads)]:
        variable = f"CKPTD_{verb.upper()}_THREADS"
        parser.add_argument(
            f"--{verb}-threads",
            metavar="N",
            type=partial(_threads, variable),
            default=os.environ.get(variable) or default(cores),
            help=f"how many parts to {verb} at once (default: ${variable}, else by the number "
            f"of cores, here {default(cores)})",
        )
    parser.add_argument(
        "--metrics-port", metavar="PORT", type=int, help="serve Prometheus metrics on this port"
    )
    parser.add_argument(
        "--metrics-host",
        metavar="ADDRESS",
        default="127.0.0.1",
        help="where to serve them (default: %(default)s)",
    )
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 up")


def _threads(variable: str, text: str) -> int:
    with suppress(ValueError):
        if 1 <= int(text) <= _MOST_THREADS:
            return int(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a whole number from 1 to {_MOST_THREADS}. Correct the option, or "
        f"{variable} if it came from there"
    )


def _serve_metrics(node: Node, address: str, port: int) -> None:
    try:
        from ckptd.daemon.metrics import serve_metrics

        serve_metrics(node, address, port)
    except ImportError:
        sys.exit("ckptd: --metrics-port needs prometheus-client. Install ckptd's extra `metrics`.")
    except (OSError, OverflowError) as error:
        sys.exit(f"ckptd: cannot serve metrics on {address}:{port}: {error}. Choose another port.")


def _listen(path: Path) -> socket.socket:
    # Held until the process ends. Whoever has it may take any socket there for a dead daemon's.
    lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if path.is_socket():
        path.unlink()
    listener = protocol.new_socket()
    os.umask(0o177)
    with protocol.short_address(path) as address:
        listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    return listener
