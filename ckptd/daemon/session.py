"""One rank's connection, from its hello until the last of its saves has ended."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptd import __version__, protocol
from ckptd.catalog.commit import Abort, SaveFolder
from ckptd.catalog.recovery import sweep
from ckptd.catalog.runs import Run, sees_run, take_turn
from ckptd.daemon.channel import Channel
from ckptd.daemon.job import Job
from ckptd.daemon.keeper import Origin
from ckptd.daemon.limits import Limits
from ckptd.daemon.mappings import Mappings
from ckptd.daemon.node import Node
from ckptd.daemon.reuse import History
from ckptd.errors import CheckpointError, SaveError, encodable
from ckptd.format.names import SaveId
from ckptd.memo import Memo
from ckptd.protocol import ProtocolError
from ckptd.storage import Storage, open_storage, to_place


async def serve(channel: Channel, node: Node) -> None:
    try:
        if channel.uid != os.geteuid():
            raise ProtocolError(f"it serves only user {os.geteuid()}. Start a daemon as yourself")
        opening, limits = await channel.receive(
            lambda message, fds: (message, Limits(fds, is_rank_visible=channel.pid != 0))
        )
        match opening:
            case protocol.AskStatus():
                saves = sorted(job.describe() for job in node.jobs)
                channel.send(
                    protocol.Status(__version__, os.getpid(), saves, node.keeper.describe())
                )
            case protocol.Recall():
                for kept, fd in node.keeper.recall(to_place(os.fsdecode(opening.root)), opening.id):
                    channel.offer(kept, fd)
            case _:
                storage = await _admit(opening, node)
                channel.end_with_process(opening.pid)
                channel.send(protocol.Welcome())
                await Session(channel, node, opening, storage).run(limits)
    except EOFError:
        pass
    except (ProtocolError, CheckpointError, OSError, ValueError) as error:
        logging.warning("refused process %d: %s", channel.pid, error)
        channel.send(protocol.Refused(encodable(error)))
    finally:
        # Only now: the end of the stream tells the rank that its memory is no longer being read.
        channel.close()


async def _admit(hello: object, node: Node) -> Storage:
    if not isinstance(hello, protocol.Hello) or hello.version != protocol.VERSION:
        raise ProtocolError(
            f"it speaks only version {protocol.VERSION} of the protocol. Restart it from the same "
            "installation of ckptd as the trainer"
        )
    root = to_place(os.fsdecode(hello.root))
    if isinstance(root, Path):
        storage: Storage = node.storage_type(root, hello.umask)
    else:
        storage = await asyncio.to_thread(open_storage, root, 0, hello.settings)
    if not await asyncio.to_thread(sees_run, storage, Run(hello.run, hello.token)):
        raise ProtocolError(
            f"it does not see at {storage.root} what rank 0 wrote there. The root must be the "
            "same folder for every rank and daemon, such as one on a shared filesystem"
        )
    return storage


class Session:
    def __init__(
        self, channel: Channel, node: Node, hello: protocol.Hello, storage: Storage
    ) -> None:
        self._channel = channel
        self._node = node
        self._hello = hello
        self._storage = storage
        self._mappings = Mappings()
        self._memo = Memo()
        self._history = History(storage, hello.rank)
        self._tasks: set[asyncio.Task[None]] = set()
        # The save being handed over, or the next one to be, and its job once it has begun.
        self._counter = hello.counter
        self._open: Job | None = None
        self._last: Job | None = None
        self._last_report: asyncio.Task[None] | None = None
        # The last job to have committed, and those after it that yet may.
        self._latest: list[Job] = []
        self._attachments: dict[str, bytes] = {}
        self._left = False
        self._turn = hello.run
        self._turn_lock = asyncio.Lock()

    async def run(self, limits: Limits) -> None:
        # A trainer may rename the root on hearing of a commit, before every node has seen it.
        self._anchored = await asyncio.to_thread(self._storage.anchored)
        try:
            while not self._left:
                await self._channel.receive(self._handle)
        finally:
            self._wind_up()
            if self._last:
                await self._last.closed.wait()
            self._pass_on_memory(limits)
            while self._tasks:
                await asyncio.wait(self._tasks)

    def _handle(self, message: protocol.Message, fds: list[int]) -> None:
        match message:
            case protocol.Part():
                if not fds and message.sums is None:
                    raise ProtocolError("a part came with neither a descriptor nor checksums")
                memory = self._mappings.view(message, fds[0]) if fds else None
                self._job(message.counter, message.name).take(message, memory)
            case protocol.Seal() | protocol.Abandon():
                if isinstance(message, protocol.Seal):
                    self._add_repeats(message)
                name = message.request.name if isinstance(message, protocol.Seal) else ""
                self._job(message.counter, name).take(message)
                self._open, self._counter = None, message.counter + 1
            case protocol.Forget():
                self._mappings.forget(message.buffer)
            case protocol.Settle():
                self._spawn(self._settle())
            case protocol.Leave():
                self._left = True
            case _:
                raise ProtocolError("it said hello twice")

    def _add_repeats(self, seal: protocol.Seal) -> None:
        if not self._attachments.keys() >= set(seal.repeats):
            raise ProtocolError("it repeats a file that it never sent")
        seal.attachments.update({path: self._attachments[path] for path in seal.repeats})
        self._attachments = seal.attachments

    def _job(self, counter: int, name: str) -> Job:
        if counter < self._counter or (self._open and counter != self._counter):
            raise ProtocolError(f"save {counter} came out of turn")
        if self._open is None:
            self._counter = counter
            save = self._next_save()
            watcher = self._node.watcher(
                SaveFolder(self._anchored, save.id, self._memo), self._hello
            )
            job = Job(
                save, self._hello, watcher, self._node.workers, self._history, self._channel.send
            )
            self._node.jobs.add(job)
            self._latest.append(job)
            self._node.keeper.drop(self._storage.root, "a new save has begun")
            self._spawn(job.write(name, self._last, self._take_turn))
            self._last_report = self._spawn(self._report(job, self._last_report))
            self._open = self._last = job
        return self._open

    async def _take_turn(self) -> int:
        def take() -> int:
            run = Run(self._hello.run, self._hello.token)
            if not sees_run(self._storage, run):
                raise SaveError("it has been removed or replaced. Make a new Client")
            return take_turn(self._storage, run, self._turn) if self._hello.rank == 0 else 0

        async with self._turn_lock:
            self._turn = await asyncio.to_thread(take)
            return self._turn

    async def _report(self, job: Job, previous: asyncio.Task[None] | None) -> None:
        if previous:
            await previous
        ending, counter = await job.ending(), job.save.id.counter
        if isinstance(ending, Abort):
            logging.warning("save %s of %s: %s", job.save.id, self._storage.root, ending.reason)
            self._node.totals.failed += 1
            self._outlive([job])
            self._channel.send(protocol.Failed(counter, encodable(ending.reason)))
        else:
            self._outlive(self._latest[: self._latest.index(job)])
            self._node.totals.add_commit(job)
            self._history.note(ending.folder, list(job.files().values()))
            self._channel.send(protocol.Committed(counter, *ending))
        await job.closed.wait()
        self._node.jobs.remove(job)
        if self._hello.rank == 0:
            with suppress(OSError, CheckpointError):
                await asyncio.to_thread(sweep, self._storage, self._hello.run)

    async def _settle(self) -> None:
        writing = asyncio.create_task(self._node.finish_writing(self._storage.root))
        while not (await asyncio.wait([writing], timeout=self._hello.timeout / 4))[0]:
            self._channel.send(protocol.Alive())
        self._channel.send(protocol.Settled())

    def _wind_up(self) -> None:
        """Spare the other ranks their wait for a save that this one will never complete."""
        verb = "closed its Client" if self._left else "exited"
        reason = f"rank {self._hello.rank} {verb} without making this save"
        if self._open:
            self._open.take(protocol.Abandon(self._counter, reason))
        elif not self._channel.hung_up:
            self._spawn(self._leave(reason))

    def _pass_on_memory(self, limits: Limits) -> None:
        """A rank that closes its Client says so, or has its buffers forgotten first."""
        for job in [] if self._left or self._channel.hung_up else self._latest:
            files, fds = job.files(), self._mappings.last_used_by(job.save.id.counter)
            origin = Origin(self._storage.root, job.save.id, self._hello.rank, limits)
            self._node.keeper.keep(origin, {files[n].path: fds[n] for n in files.keys() & fds})
        self._mappings.clear()

    def _outlive(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._latest.remove(job)
            self._node.keeper.drop(self._storage.root, "it is not the latest", job.save.id)

    async def _leave(self, reason: str) -> None:
        missed = False
        try:
            if self._hello.world_size > 1:
                missed = await asyncio.to_thread(self._next_save().forgo, reason)
        except FileNotFoundError:
            pass  # The root has gone, and no other rank can save there either.
        except (OSError, CheckpointError) as error:
            logging.warning("could not record that %s: %s", reason, error)
        self._channel.send(protocol.Left(missed))

    def _next_save(self) -> SaveFolder:
        return SaveFolder(self._storage, SaveId(self._hello.run, self._counter), self._memo)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
