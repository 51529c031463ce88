"""One rank's share of one save: hash and write its parts, then vote."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from ckptd import protocol
from ckptd.catalog import holds
from ckptd.catalog.commit import Abort, SaveFolder
from ckptd.catalog.watch import Ending
from ckptd.daemon.reuse import SMALLEST_BYTES, Earlier, History
from ckptd.daemon.watcher import Watcher
from ckptd.daemon.workers import Workers
from ckptd.errors import CheckpointError, SaveError, encodable
from ckptd.format.checksums import digest, sums_of
from ckptd.format.image import aligned
from ckptd.format.index import Attachment, Index, Shard
from ckptd.format.names import is_attachment_path, is_name, is_shard_path

_shard_decoder = msgspec.msgpack.Decoder(Shard)


class Job:
    def __init__(
        self,
        save: SaveFolder,
        hello: protocol.Hello,
        watcher: Watcher,
        workers: Workers,
        history: History,
        send: Callable[[protocol.Message], None],
    ) -> None:
        self.save = save
        self.start = time.monotonic()
        # Set once this rank has voted, or never will, and none of its memory is being read.
        self.closed = asyncio.Event()
        self._hello = hello
        self._watcher = watcher
        self._workers = workers
        self._history = history
        self._send = send
        self._inbox: asyncio.Queue[tuple[protocol.Message, memoryview | None]] = asyncio.Queue()
        self._writes: list[asyncio.Task[None]] = []
        self._shards: dict[int, Shard] = {}
        self._begun = asyncio.Lock()
        self._stopped = False
        self._turn = 0

    def describe(self) -> tuple[str, str, int, str]:
        state = "waiting for the commit" if self.closed.is_set() else "writing"
        return encodable(self.save.storage.root), str(self.save.id), self._hello.rank, state

    def files(self) -> dict[int, Shard]:
        """The shards that were written, by the number of their part."""
        return {number: shard for number, shard in sorted(self._shards.items()) if shard.path}

    def take(self, message: protocol.Message, memory: memoryview | None = None) -> None:
        """Queue a Part, or the Seal or Abandon that ends them."""
        self._inbox.put_nowait((message, memory))

    async def write(
        self, name: str, previous: "Job | None", take_turn: Callable[[], Awaitable[int]]
    ) -> None:
        try:
            try:
                # At once: its place is that of its arrival, however long it then queues.
                self._turn = await take_turn()
            finally:
                if previous:
                    await previous.closed.wait()
            async with self._begun:
                if not self._stopped and not await asyncio.to_thread(
                    self.save.begin, self._hello.rank, self._hello.timeout, name
                ):
                    self._stopped = True
                    self._watcher.wake()
        except (OSError, CheckpointError) as error:
            await self._fail(error)
        while isinstance((entry := await self._inbox.get())[0], protocol.Part):
            self._writes.append(asyncio.create_task(self._persist(entry[0], entry[1])))
        if isinstance(entry[0], protocol.Abandon):
            await self._abort(entry[0].reason)
        await asyncio.gather(*self._writes)
        if isinstance(entry[0], protocol.Seal):
            self._writes.append(asyncio.create_task(self._vote(entry[0])))
            await self._writes[-1]
        self._watcher.wake()
        self.closed.set()

    async def ending(self) -> Ending:
        ending = await self._watcher.ending(lambda warning: self._send(protocol.Alive(warning)))
        self._stopped = True
        async with self._begun:
            await asyncio.gather(*self._writes)
        if isinstance(ending, Abort):
            await asyncio.to_thread(self._discard_if_aborted)
        return ending

    async def _persist(self, part: protocol.Part, memory: memoryview | None) -> None:
        sums = None
        try:
            if not self._stopped:
                shard = await asyncio.to_thread(self._decode, part)
                if memory is not None:
                    await self._hash_and_write(part, shard, memory)
                self._shards[part.number], sums = shard, shard.sums
        except Exception as error:
            await self._fail(error)
        if memory is not None:
            self._send(protocol.Released(part.counter, part.number, sums))

    def _decode(self, part: protocol.Part) -> Shard:
        decode = partial(_shard_decoder.decode, part.shard)
        shard = self.save.memo.get(("shard", part.number), part.shard, decode)
        return msgspec.structs.replace(shard, sums=part.sums or b"")

    async def _hash_and_write(self, part: protocol.Part, shard: Shard, memory: memoryview) -> None:
        pages = memory[: aligned(shard.size)]
        if len(pages) < aligned(shard.size) or (shard.path and not is_shard_path(shard.path)):
            raise SaveError(f"the part {shard.path!r} is shorter than it claims, or misnamed")
        loop, image = asyncio.get_running_loop(), pages[: shard.size]
        is_large = bool(shard.path) and shard.size >= SMALLEST_BYTES
        alike = await asyncio.to_thread(self._history.lookalikes, shard, image) if is_large else []
        is_copy = (
            is_large
            and self._hello.world_size > 1
            and all(p.spread == "copy" for p in shard.pieces)
        )
        blocks = partial(self.save.memo.get, ("blocks", part.number), part.shard, shard.blocks)
        hashing = loop.run_in_executor(
            self._workers.hashing, lambda: shard.sums or sums_of(pages, blocks())
        )
        try:
            # Any other shard is hashed while it is written.
            if alike or is_copy:
                shard.sums = await hashing
            if shard.path:
                write = partial(self._write_shard, shard, pages, alike)
                store = partial(self._watcher.twins.store, self.save, shard, write)
                work = store if is_copy else partial(write, [])
                await loop.run_in_executor(self._workers.writing, work)
        finally:
            await asyncio.wait([hashing])
        shard.sums = hashing.result()

    def _write_shard(
        self, shard: Shard, pages: memoryview, alike: list[Earlier], twin: list[Earlier]
    ) -> None:
        self._on_progress()
        for path, sums in [*twin, *alike]:
            if sums == shard.sums and self.save.reuse_shard(path, shard, self._on_progress):
                return
        self.save.write_shard(shard.path, pages, shard.size, self._on_progress)

    def _on_progress(self) -> None:
        if self._stopped:
            raise SaveError("the save has ended")
        self._watcher.note_progress()

    async def _vote(self, seal: protocol.Seal) -> None:
        try:
            if not self._stopped:
                await asyncio.to_thread(self._write_index, seal)
            self._send(protocol.Voted(seal.counter))
        except Exception as error:
            await self._fail(error)

    def _write_index(self, seal: protocol.Seal) -> None:
        if len(self._shards) != seal.parts:
            raise SaveError(f"only {len(self._shards)} of its {seal.parts} parts arrived")
        if not is_name(seal.request.name) or not all(map(is_attachment_path, seal.attachments)):
            raise SaveError("a name would lead outside the checkpoint")
        if seal.hold:
            holds.hold(self.save.storage, self.save.id)
        for path, data in seal.attachments.items():
            self.save.write_attachment(path, data)
        self.save.vote(
            Index(
                id=self.save.id,
                turn=self._turn,
                rank=self._hello.rank,
                world_size=self._hello.world_size,
                request=seal.request,
                items=seal.items,
                shards=list(self.files().values()),
                samples=[shard for _, shard in sorted(self._shards.items()) if not shard.path],
                divisions=seal.divisions,
                attachments={p: Attachment(len(d), digest(d)) for p, d in seal.attachments.items()},
            )
        )

    async def _fail(self, error: Exception) -> None:
        await self._abort(
            f"rank {self._hello.rank} could not write under {self.save.storage.root}: {error}"
        )

    async def _abort(self, reason: str) -> None:
        if self._stopped:
            return
        self._stopped = True
        try:
            await asyncio.to_thread(self.save.abort, reason, self._hello.rank)
        except (OSError, CheckpointError):
            self._watcher.fail(reason)
        self._watcher.wake()

    def _discard_if_aborted(self) -> None:
        try:
            # A failure that storage does not record may yet turn out a commit, on another node.
            if isinstance(self.save.outcome(), Abort):
                self.save.discard()
        except (OSError, CheckpointError) as error:
            logging.warning("save %s could not be cleaned up: %s", self.save.id, error)
