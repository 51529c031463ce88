"""What a rank and its daemon say to each other, and how it travels.

The socket is SOCK_SEQPACKET, so each message arrives whole and with its own descriptors. A large
message travels in a memfd: sending it then never waits for the other side to read.

    Hello -> Welcome | Refused
    for each save, in order:  Part ..., then Seal | Abandon
        each Part -> Released;  the save -> Voted, then Committed | Failed
    Settle -> Settled;  Leave -> Left

Two questions take the place of a Hello, and their answers end the connection:

    AskStatus -> Status;  Recall -> Kept ...
"""

import array
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ckptd import linux
from ckptd.format.index import Count, Division, Request, WorldSize
from ckptd.format.names import SaveId
from ckptd.format.retention import Policy

VERSION = 3
MAX_MESSAGE_BYTES = 2000 << 20
_INLINE_BYTES = 4096
_INLINE, _SPILLED = b"i", b"s"
MAX_CGROUPS = 15
# Those of a Hello, and the memfd of a large message.
_MAX_FDS = MAX_CGROUPS + 1


class ProtocolError(Exception):
    """The other side broke the protocol, and its connection must end."""


class Message(msgspec.Struct, tag=True):
    pass


class Hello(Message):
    """Comes with a descriptor of the folder of each cgroup that limits the rank's memory."""

    version: int
    pid: int
    root: bytes
    run: Count
    token: str
    rank: Count
    world_size: WorldSize
    umask: Count
    timeout: Annotated[float, msgspec.Meta(gt=0)]
    policy: Policy
    # The first save that this connection will hand over.
    counter: Count
    # A bucket's endpoint and credentials.
    settings: dict[str, str] = {}


class Part(Message):
    """One shard, in the memfd that comes with this message. The daemon owns it until Released.

    It has `sums` if it has been hashed already, and no memfd if an earlier daemon made it durable.
    """

    counter: Count
    number: Count
    # Names the memfd, so that the daemon can keep its mapping from one save to the next.
    buffer: int
    # An encoded Shard. One without a path is a sample: hashed, but not written.
    shard: bytes
    sums: bytes | None = None
    # The checkpoint's, which a bucket needs before any file.
    name: str = ""


class Seal(Message):
    counter: Count
    parts: Count
    request: Request
    items: dict[str, bytes]
    divisions: dict[str, Division]
    attachments: dict[str, bytes]
    # Whether to keep retention off the checkpoint, for an export.
    hold: bool = False
    # Attachments that are as in the last Seal on this connection, and so are not sent again.
    repeats: list[str] = []


class Abandon(Message):
    counter: Count
    reason: str


class Forget(Message):
    buffer: int


class Settle(Message):
    """Asks for an answer once this daemon has nothing left to write under the root."""


class Leave(Message):
    """This rank will make no more saves."""


class AskStatus(Message):
    pass


class Recall(Message):
    """Asks for the parts of a checkpoint that dead trainers left in the daemon's memory."""

    root: bytes
    id: SaveId


class Kept(Message):
    """Comes with a memfd that held this shard, unless a later save has begun to overwrite it."""

    rank: Count
    path: str


class Status(Message):
    version: str
    pid: int
    # For each rank's share of a save: root, id, rank and state.
    saves: list[tuple[str, str, int, str]]
    # For each rank's share of a checkpoint that is kept in memory: root, id, rank and bytes.
    kept: list[tuple[str, str, int, int]]


class Welcome(Message):
    pass


class Refused(Message):
    reason: str


class Released(Message):
    counter: Count
    number: Count
    # None if the shard was not written, because the save no longer needs it.
    sums: bytes | None


class Voted(Message):
    counter: Count


class Committed(Message):
    counter: Count
    folder: str
    metrics: dict[str, float]
    warnings: list[str]


class Failed(Message):
    counter: Count
    reason: str


class Alive(Message):
    """The daemon and its storage respond, and it is minding the deadline."""

    warning: str = ""


class Settled(Message):
    pass


class Left(Message):
    # Whether other ranks began a save that this one never made.
    missed_save: bool


FROM_CLIENT = msgspec.msgpack.Decoder(
    Hello | Part | Seal | Abandon | Forget | Settle | Leave | AskStatus | Recall
)
FROM_DAEMON = msgspec.msgpack.Decoder(
    Welcome
    | Refused
    | Released
    | Voted
    | Committed
    | Failed
    | Alive
    | Settled
    | Left
    | Status
    | Kept
)


def send(sock: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    data = msgspec.msgpack.encode(message)
    with ExitStack() as stack:
        frame = _INLINE + data if len(data) < _INLINE_BYTES else _SPILLED
        if frame == _SPILLED:
            spill = stack.enter_context(open(linux.memfd("ckptd-message"), "wb"))
            spill.write(data)
            spill.flush()
            fds = [*fds, spill.fileno()]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        sock.sendmsg([frame], rights, socket.MSG_NOSIGNAL)


@contextmanager
def received(
    sock: socket.socket, decoder: "msgspec.msgpack.Decoder[Any]"
) -> Iterator[tuple[Any, list[int]]]:
    """Yield the next message and its descriptors, which close afterwards. EOFError at the end."""
    fds = array.array("i")
    space = socket.CMSG_SPACE(_MAX_FDS * fds.itemsize)
    try:
        frame, ancillary, flags, _ = sock.recvmsg(_INLINE_BYTES, space, socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:
        # The peer died with messages unread. What it sent is still queued behind this error.
        frame, ancillary, flags, _ = sock.recvmsg(_INLINE_BYTES, space, socket.MSG_CMSG_CLOEXEC)
    for _, _, data in ancillary:
        fds.frombytes(data)
    try:
        if flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC):
            raise ProtocolError("a frame was too large, or its descriptors could not be received")
        if not frame:
            raise EOFError
        spilled = frame == _SPILLED and len(fds) > 0
        try:
            message = decoder.decode(_read_spill(fds[-1]) if spilled else frame[1:])
        except (OSError, ValueError, RecursionError) as error:
            raise ProtocolError(f"a frame is malformed: {error}") from None
        yield message, fds.tolist()[: len(fds) - spilled]
    finally:
        for fd in fds:
            os.close(fd)


def _read_spill(fd: int) -> bytes:
    size = os.fstat(fd).st_size
    if size > MAX_MESSAGE_BYTES:
        raise ValueError(f"{size} bytes is over the limit of {MAX_MESSAGE_BYTES}")
    return os.pread(fd, size, 0)


def reopen(fd: int) -> int:
    """The same memfd, with locks of its own. A descriptor that was sent shares its sender's."""
    return os.open(f"/proc/self/fd/{fd}", os.O_RDWR)


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """An address for `path` that fits the 107 bytes a socket allows, however deep its folder."""
    fd = os.open(path.parent, linux.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{path.name}"
    finally:
        os.close(fd)


def peer(sock: socket.socket) -> tuple[int, int]:
    """The pid and uid of the process at the other end."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid
