"""Polling storage for one save's ending, once for all of its ranks on this node."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from ckptd.catalog.commit import Abort, SaveFolder
from ckptd.catalog.watch import Ending, Watch
from ckptd.daemon.reuse import Twins
from ckptd.errors import CheckpointError
from ckptd.protocol import Hello

_FIRST_DELAY = 0.002
_LONGEST_DELAY = 0.25
# Many nodes each look less often, so that together they stay within what a bucket allows.
_DELAY_PER_RANK = 1 / 2048
_BEAT_SECONDS = 1.0
_SLOW_SECONDS = 30.0


class Watcher:
    def __init__(self, save: SaveFolder, hello: Hello) -> None:
        self._save = save
        self._hello = hello
        self._timeout = hello.timeout
        # The lowest on this node.
        self.rank = hello.rank
        self.twins = Twins()
        self._task: asyncio.Task[Ending] | None = None
        self._wake = asyncio.Event()
        self._listeners: list[Callable[[str], None]] = []
        self._progressed = False
        self._local_failure: Abort | None = None

    def note_progress(self) -> None:
        """Bytes were written here. Any thread may call this."""
        self._progressed = True

    def wake(self) -> None:
        self._wake.set()

    def fail(self, reason: str) -> None:
        """End the wait on this node, when storage cannot even record an abort."""
        self._local_failure = Abort(reason)
        self.wake()

    async def ending(self, on_beat: Callable[[str], None]) -> Ending:
        """Wait for the save to end. The deadline runs from the first call."""
        self._listeners.append(on_beat)
        self._task = self._task or asyncio.create_task(self._watch())
        return await self._task

    async def _watch(self) -> Ending:
        watch = Watch(self._save, self._hello.world_size, self._hello.policy, rank=self.rank)
        beat_seconds = min(_BEAT_SECONDS, self._timeout / 4)
        longest = min(max(_LONGEST_DELAY, self._hello.world_size * _DELAY_PER_RANK), _BEAT_SECONDS)
        last_beat, delay = time.monotonic(), longest
        warned = False
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), min(delay, beat_seconds))
                delay = _FIRST_DELAY if watch.leads else max(_FIRST_DELAY, longest - _LONGEST_DELAY)
            self._wake.clear()
            delay = min(delay * 1.5, longest)
            watch.leads |= self.rank == 0
            beat_is_due = time.monotonic() - last_beat >= beat_seconds
            if ending := await asyncio.to_thread(self._poll, watch, beat_is_due):
                return ending
            if beat_is_due:
                last_beat = time.monotonic()
                is_slow = watch.quiet_seconds > min(_SLOW_SECONDS, self._timeout / 2)
                warning = ""
                with suppress(OSError):
                    if is_slow and not warned:
                        warning = f"is still waiting for {await asyncio.to_thread(watch.absentees)}"
                warned = warned or is_slow
                for listener in self._listeners:
                    listener(warning)

    def _poll(self, watch: Watch, beat_is_due: bool) -> Ending | None:
        try:
            if self._progressed and (beat_is_due or watch.quiet_seconds > self._timeout):
                self._progressed = False
                with suppress(FileNotFoundError):  # The save has just ended.
                    self._save.beat(self._timeout)
            ending = watch.poll()
            if ending is None and watch.quiet_seconds > self._timeout:
                watch.leads = True  # A leader that stalls is no reason to lose a complete save.
                if (ending := watch.poll()) is None:
                    watch.give_up(self._timeout)
                    ending = watch.poll()
            return ending or self._local_failure
        except (OSError, CheckpointError) as error:
            if self._local_failure or watch.quiet_seconds > self._timeout:
                return self._local_failure or Abort(f"storage kept failing: {error}")
            if beat_is_due:
                logging.warning("save %s: trying again after: %s", self._save.id, error)
            return None
