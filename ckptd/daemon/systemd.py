"""What the daemon owes systemd, when that has started it: taking its socket, and reporting."""

import asyncio
import os
import socket
from contextlib import suppress

_FIRST_PASSED_FD = 3


def passed_socket() -> socket.socket | None:
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    return socket.socket(fileno=_FIRST_PASSED_FD)


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, suppress(OSError):
            abstract = address.startswith("@")
            sock.sendto(
                message.encode(), socket.MSG_DONTWAIT, f"\0{address[1:]}" if abstract else address
            )


def feed_watchdog() -> None:
    """From the event loop, so that a daemon whose loop is stuck gets restarted."""
    if microseconds := int(os.environ.get("WATCHDOG_USEC", "0")):
        notify("WATCHDOG=1")
        asyncio.get_running_loop().call_later(microseconds / 2e6, feed_watchdog)
