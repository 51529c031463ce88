"""The link to the daemon. It outlives any one daemon, and never blocks whoever sends."""

import logging
import math
import os
import select
import threading
import time
from collections.abc import Callable, Set
from typing import TypeVar
from weakref import WeakSet

import msgspec

from ckptd import cgroups, host, launch, protocol
from ckptd.errors import SaveError
from ckptd.format.names import SaveId
from ckptd_client.link.connection import Connection
from ckptd_client.link.handover import Handover, Handovers, Lent

_RETRY_SECONDS = 0.05
_IDLE_RETRY_SECONDS = 1.0
# A daemon that was named but does not listen may be restarting. After this long it is a typo.
_FIRST_CONNECT_SECONDS = 5.0
_WARN_SECONDS = 5.0
_MAX_DAEMONS_LOST = 10

Answer = TypeVar("Answer", bound=protocol.Message)

_log = logging.getLogger("ckptd")
_open: WeakSet["Link"] = WeakSet()


class Link:
    """Only the end of its stream frees what a daemon was lent, so the link never gives a
    connection up: a daemon that is merely slow may still be reading that memory.
    """

    def __init__(
        self,
        address: str | os.PathLike[str] | None,
        hello: protocol.Hello,
        cpus: Set[int] | None = None,
    ) -> None:
        """Connect. `cpus` are those of all the node's ranks, for a private daemon to run on."""
        self.address = address and os.path.abspath(address)
        self._name = f"the daemon at {self.address}" if address else "the daemon"
        self._hello = hello
        self._cpus = cpus
        self._changed = threading.Condition()
        self._connection: Connection | None = None
        self._saves = Handovers()
        self._next_counter = 0
        self._question: protocol.Message | None = None
        self._answer: protocol.Message | None = None
        self._expected: type = protocol.Welcome
        self._heard_at = self._retry_at = time.monotonic()
        # What to blame if nothing is heard. Empty until the first try, which may start a daemon.
        self._trouble = ""
        self._was_welcomed = self._has_warned = self._closed = False
        self._cgroups = cgroups.open_limited(host.membership(), protocol.MAX_CGROUPS)
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._run, name="ckptd-link", daemon=True)
        _open.add(self)
        try:
            self._ask(None, protocol.Welcome, _FIRST_CONNECT_SECONDS)
        except BaseException:
            self.close()
            raise

    @property
    def next_id(self) -> SaveId:
        return SaveId(self._hello.run, self._next_counter)

    def open_save(self) -> Handover:
        with self._changed:
            save = self._saves[self._next_counter] = Handover(self._next_counter)
            self._next_counter += 1
            return save

    def lend(
        self, save: Handover, part: protocol.Part, fd: int, release: Callable[[], None]
    ) -> None:
        with self._changed:
            save.lent[part.number] = Lent(part, fd, release)
            if save.result:
                save.release(part.number, None)
            else:
                save.active_at = time.monotonic()
                self._post(part, fd)

    def conclude(self, save: Handover, last: protocol.Seal | protocol.Abandon) -> None:
        """Every save that is opened must be concluded, before the next is opened."""
        with self._changed:
            if save.last is None:
                save.last, save.active_at = last, time.monotonic()
                if save.counter in self._saves:
                    self._post(last)
                self._saves.drop_if_over(save)

    def forget(self, buffer: int) -> None:
        with self._changed:
            self._post(protocol.Forget(buffer))

    def is_stuck(self) -> bool:
        with self._changed:
            timeout = self._hello.timeout
            return any(save.lent and self._silence(save) > timeout for save in self._saves.values())

    def settle(self) -> None:
        """Wait until the daemon has written all that anyone has handed it under this root."""
        self._ask(protocol.Settle(), protocol.Settled, self._hello.timeout)

    def leave(self) -> bool:
        """Return whether other ranks began a save that this one never made."""
        return self._ask(protocol.Leave(), protocol.Left, 0).missed_save

    def say_goodbye(self) -> None:
        """As `leave`, without waiting. The daemon keeps the memory of a rank that does neither."""
        with self._changed:
            self._post(protocol.Leave())

    def close(self) -> None:
        with self._changed:
            self._closed = True
            os.eventfd_write(self._wakeup, 1)
        self._thread.join()
        with self._changed:
            self._saves.fail_all("its Client was closed first. The daemon may still commit it")
            self._disconnect()
            self.close_descriptors()

    def close_descriptors(self) -> None:
        _open.discard(self)
        for fd in (self._wakeup, *self._cgroups):
            os.close(fd)
        if self._connection:
            self._connection.socket.close()

    def _ask(
        self, question: protocol.Message | None, kind: type[Answer], patience: float
    ) -> Answer:
        """`patience` is how long to wait for a daemon to appear, if none is connected."""
        with self._changed:
            self._question, self._expected, self._answer = question, kind, None
            self._heard_at = time.monotonic()
            if question:
                self._post(question)
            else:
                self._thread.start()
            try:
                while self._answer is None:
                    limit = min(math.inf if self._connection else patience, self._hello.timeout)
                    if self._trouble and time.monotonic() - self._heard_at > limit:
                        break
                    self._changed.wait(_RETRY_SECONDS)
            finally:
                self._question = None
            if isinstance(self._answer, protocol.Refused):
                raise SaveError(f"Cannot use {self._name}: {self._answer.reason}.")
            if not isinstance(self._answer, kind):
                raise SaveError(f"Cannot use {self._name}: {self._trouble}.")
            return self._answer

    def _post(self, message: protocol.Message, *fds: int) -> None:
        if self._connection:
            self._connection.outbox.append((message, fds))
            self._flush()
            if self._connection.outbox:
                os.eventfd_write(self._wakeup, 1)

    def _flush(self) -> None:
        while self._connection and self._connection.outbox:
            try:
                sent = self._connection.send_next()
            except OSError as error:
                # The socket is full or broken, or descriptors are short. The thread tries again.
                if not isinstance(error, BlockingIOError):
                    self._trouble = f"sending to it failed: {error}"
                return
            if isinstance(sent, protocol.Seal) and sent.counter in self._saves:
                self._saves[sent.counter].sent.set()

    def _run(self) -> None:
        try:
            if self._cpus:
                # Only this thread's affinity changes. A daemon that it starts inherits that.
                os.sched_setaffinity(0, self._cpus)
            while not self._closed:
                self._serve()
        except Exception as error:
            # Nothing else minds the deadlines, so nothing may be left waiting.
            _log.exception("The link to %s has broken.", self._name)
            while not self._closed:
                with self._changed:
                    self._handle(protocol.Refused(f"the link to it broke with {error!r}"))
                    self._changed.wait(_RETRY_SECONDS)

    def _serve(self) -> None:
        is_needed = self._saves or self._question or not self._was_welcomed
        if self._connection is None and (is_needed or time.monotonic() > self._retry_at):
            self._connect()
            self._retry_at = time.monotonic() + _IDLE_RETRY_SECONDS
        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        if self._connection:
            poller.register(self._connection.socket, select.POLLIN)
        is_idle = self._connection and not self._connection.outbox
        seconds = min(1.0, self._hello.timeout / 4) if is_idle else _RETRY_SECONDS
        if self._wakeup in dict(poller.poll(seconds * 1000)):
            os.eventfd_read(self._wakeup)
        with self._changed:
            self._receive()
            self._flush()
            self._check_deadlines()
            self._changed.notify_all()

    def _connect(self) -> None:
        try:
            connection = Connection(launch.connect(self.address))
        except SaveError as error:
            with self._changed:
                self._handle(protocol.Refused(str(error).rstrip(".")))
            return
        except OSError as error:
            self._trouble = f"nothing listens there ({error.strerror}). Start it with `ckptd`"
            return
        with self._changed:
            self._saves.drop_ended()
            self._connection, self._trouble = connection, "it, or its storage, does not respond"
            counter = min(self._saves, default=self._next_counter)
            hello = msgspec.structs.replace(self._hello, counter=counter)
            connection.outbox.append((hello, self._cgroups))
            for save in self._saves.values():
                connection.outbox.extend(save.messages())
            if self._question:
                connection.outbox.append((self._question, ()))
            self._flush()

    def _receive(self) -> None:
        while connection := self._connection:
            try:
                with protocol.received(connection.socket, protocol.FROM_DAEMON) as (message, _):
                    self._handle(message)
            except BlockingIOError:
                return
            except protocol.ProtocolError as error:
                self._handle(protocol.Refused(f"{error}. Restart it from this installation"))
            except (EOFError, OSError):
                self._disconnect()

    def _handle(self, message: protocol.Message) -> None:
        self._heard_at = time.monotonic()
        save = self._saves.get(getattr(message, "counter", -1))
        match message:
            case protocol.Released() if save:
                save.release(message.number, message.sums)
            case protocol.Voted() if save:
                save.voted.set()
            case protocol.Committed() | protocol.Failed() if save:
                save.end(message)
            case protocol.Refused():
                self._answer, self._trouble = message, message.reason
                self._saves.fail_all(f"{self._name} cannot be used: {message.reason}")
            case protocol.Alive() if message.warning:
                _log.warning("A save of rank %d %s.", self._hello.rank, message.warning)
            case protocol.Welcome():
                self._was_welcomed, self._has_warned = True, False
            case protocol.Left():
                self._closed = True
        if isinstance(message, self._expected):
            self._question, self._answer = None, message
        if save:
            self._saves.drop_if_over(save)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.socket.close()
        self._connection = None
        if not isinstance(self._answer, protocol.Refused):
            self._trouble = "it exited"
        for save in self._saves.values():
            save.daemons_lost += 1
            if save.daemons_lost > _MAX_DAEMONS_LOST:
                save.end(protocol.Failed(save.counter, f"{self._name} keeps dying. See its log"))
        self._saves.drop_ended()

    def _silence(self, save: Handover) -> float:
        """Return for how many seconds the daemon has kept this save waiting without a word."""
        # One that has not begun may be waiting for buffers that an earlier one lent. Otherwise it
        # waits for its device, which is no fault of the daemon's.
        if not (save.has_begun or any(other.lent for other in self._saves.values())):
            return 0
        return time.monotonic() - max(self._heard_at, save.active_at)

    def _check_deadlines(self) -> None:
        timeout = self._hello.timeout
        for save in self._saves.values():
            silence = 0 if save.result else self._silence(save)
            if silence > timeout:
                reason = f"nothing was heard from {self._name} for {timeout:g} s: {self._trouble}"
                save.end(protocol.Failed(save.counter, reason))
            elif silence > _WARN_SECONDS and not self._has_warned:
                self._has_warned = True
                _log.warning("A save is waiting for %s: %s.", self._name, self._trouble)
        if self._connection is None:
            self._saves.drop_ended()


def _close_in_child() -> None:
    for link in list(_open):
        link.close_descriptors()


os.register_at_fork(after_in_child=_close_in_child)
