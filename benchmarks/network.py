"""Hosts as network namespaces, on a bridge that has a namespace of its own. It takes root."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

BRIDGE_ADDRESS = "10.77.0.254"
INTERFACE = "eth0"
_CLONE_NEWNET = 0x40000000


def address(host: int) -> str:
    return f"10.77.0.{host + 1}"


def on_host(host: int) -> list[str]:
    """A prefix that runs a command there, under the host's own name."""
    rename = ["unshare", "--uts", "sh", "-c", f'hostname host-{host} && exec "$@"', "-"]
    return ["ip", "netns", "exec", _namespace(host), *rename]


def set_link(host: int, state: str) -> None:
    """At the bridge, so that the host's packets vanish without an error."""
    _ip(f"-n {_namespace('bridge')} link set port{host} {state}")


def sent_bytes(host: int) -> int:
    return int(psutil.net_io_counters(pernic=True)[f"port{host}"].bytes_recv)


@contextmanager
def network(hosts: int) -> Iterator[None]:
    """This process moves in with the bridge, so the machine's own network is left as it is."""
    bridge = _namespace("bridge")
    with ExitStack() as stack:
        for name in [bridge, *map(_namespace, range(hosts))]:
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
            _ip(f"-n {name} link set lo up")
        _ip(f"-n {bridge} link add name switch up type bridge")
        _ip(f"-n {bridge} address add {BRIDGE_ADDRESS}/24 dev switch")
        for host in range(hosts):
            name = _namespace(host)
            _ip(f"-n {bridge} link add port{host} type veth peer name {INTERFACE} netns {name}")
            _ip(f"-n {bridge} link set port{host} master switch up")
            _ip(f"-n {name} address add {address(host)}/24 dev {INTERFACE}")
            _ip(f"-n {name} link set {INTERFACE} up")
        with open(f"/run/netns/{bridge}") as handle:
            if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"Cannot enter the namespace {bridge}")
        yield


def _namespace(member: int | str) -> str:
    return f"ckptd-{os.getpid()}-{member}"


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)
