"""Saving to exact paths, as frameworks do, where a Client saves names under one root."""

import atexit
import logging
import os
import re
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ckptd.catalog.listing import Checkpoint
from ckptd.catalog.runs import sees_run
from ckptd.errors import CheckpointError, SaveError
from ckptd.storage import Place, to_place
from ckptd_client.client import Client
from ckptd_client.integrations import places
from ckptd_client.ranks import Ranks
from ckptd_client.saving.request import Call
from ckptd_client.saving.save import Save
from ckptd_client.staging.plan import Arrangement, Plan
from ckptd_client.staging.stager import Stager
from ckptd_client.staging.steps import watch_steps

AnyPath = str | os.PathLike[str]

_log = logging.getLogger("ckptd")
_OPEN_ROOTS = 4
_OPTIONS = (
    *("group", "distributed", "overlap", "socket", "timeout"),
    *("max_host_bytes", "max_device_bytes"),
)
_live: set["Destinations"] = set()

# No Client exists until the first save, which needs to know what memory training takes.
watch_steps()


class _Sibling(Client):
    """Shares its buffers with the Clients of other roots."""

    def __init__(self, root: Place, stager: Stager | None, **options: Any) -> None:
        self.stager = stager
        self.names: set[str] = set()
        super().__init__(root, **options)

    def _open_stager(self, *options: Any) -> Stager:
        self.stager = self.stager or super()._open_stager(*options)
        return self.stager

    def save(self, call: Call) -> Save:
        self._check_open()
        return self._saver.save(call)

    def is_still_there(self, together: bool) -> bool:
        """`together` is for when one rank may be renaming the root just now."""
        look = partial(sees_run, self._storage, self._run)
        return self._storage.is_bucket or (self.ranks.first(look) if together else look())

    def is_stuck(self) -> bool:
        return self._link.is_stuck()


class Destinations:
    """Make the same saves on every rank. A save replaces what is at its path."""

    def __init__(
        self,
        options: Mapping[str, Any],
        stock: places.Stock,
        arrangement: Arrangement | None = None,
    ) -> None:
        check_options(options)
        self.ranks = Ranks(options.get("group"), options.get("distributed", True))
        self._options, self._stock = options, stock
        self._arrangement = arrangement or Arrangement()
        self._clients: dict[Place, _Sibling] = {}
        self._retired: list[_Sibling] = []
        self._thread = futures.ThreadPoolExecutor(1, "ckptd-after-commit")
        self._last_task: futures.Future[None] | None = None
        # Saves whose ending nobody has been told of, and their paths.
        self._saves: dict[Save, Place] = {}
        self._removals: dict[Place, futures.Future[None]] = {}
        self._last_failed = False
        self._pid = os.getpid()

    def save(
        self,
        path: AnyPath,
        step: int,
        state: Mapping[str, Any],
        *,
        files: Mapping[str, bytes] | None = None,
        files_for_plan: Callable[[Plan], dict[str, bytes]] | None = None,
        result: type[Save] = Save,
    ) -> Save:
        """Like `save_async`. The future resolves once the checkpoint is at `path`."""
        path = self._place(path)
        if isinstance(path, Path):
            places.check(path, self._stock)
            if outer := self.in_flight().intersection(path.parents):
                raise SaveError(f"{path} is inside the checkpoint {outer.pop()}. Save beside it.")
        if (removal := self._removals.pop(path, None)) and not removal.cancel():
            futures.wait([removal])
        client = self._client_for(path)
        client.names.add(path.name)
        # In a folder, what it displaces may hold files to be kept, so that goes afterwards.
        overwrite = not isinstance(path, Path)
        inner = client.save(
            Call(step, state, None, files, path.name, overwrite, files_for_plan=files_for_plan)
        )
        inner.observed = True  # Through the future that stands for it.
        save = result(step, inner.nbytes)
        save.staged, save.blocked_seconds = inner.staged, inner.blocked_seconds
        earlier, self._saves = self._saves, {**self._saves, save: path}
        self._enqueue(lambda: self._finish(inner, save, path))
        self._raise_unobserved([each for each in earlier if each.done()])
        return save

    def prepare(self, path: AnyPath, state: Mapping[str, Any]) -> None:
        """Like `Client.prepare`, for saves beside `path`."""
        self._client_for(self._place(path)).prepare(state)

    def after_commits(self, work: Callable[[], object], what: str) -> futures.Future[None]:
        """Have rank 0 do something once the saves so far have committed, unless the last failed."""

        def run() -> None:
            try:
                if self._last_failed:
                    _log.warning("Since a save failed, ckptd did not %s.", what)
                elif self.ranks.rank == 0:
                    work()
            except Exception as error:
                _log.error("Could not %s: %s", what, error)

        return self._enqueue(run)

    def remove(self, path: AnyPath) -> None:
        path = absolute(path)
        self._removals = {p: task for p, task in self._removals.items() if not task.done()}
        self._removals[path] = self.after_commits(lambda: places.remove(path), f"remove {path}")

    def in_flight(self) -> set[Place]:
        return {path for save, path in self._saves.items() if not save.done()}

    def wait(self) -> None:
        """Wait for all that was asked so far, and raise any failure that nobody has seen."""
        self.join()
        self._raise_unobserved(list(self._saves))

    def join(self) -> None:
        futures.wait([self._last_task] if self._last_task else [])

    def close(self) -> None:
        """Wait, and free the memory. A later save starts afresh."""
        if self._pid == os.getpid():
            self.join()
            _live.discard(self)
            clients = [*self._retired, *self._clients.values()]
            self._clients, self._retired = {}, []
            with ExitStack() as stack:
                for client in clients:
                    stack.callback(client.close)
                self.wait()

    def _place(self, path: AnyPath) -> Place:
        return absolute(path) if self._stock.is_file else place_of(path)

    def _client_for(self, path: Place) -> _Sibling:
        """Every rank takes the same decisions here, since making a Client is a collective."""
        client = self._clients.pop(path.parent, None)
        # The folder may be a new one, the old having been renamed.
        if client and not client.is_still_there(together=path.name in client.names):
            self._retired.append(client)
            client = None
        if client is None:
            stager = next((c.stager for c in (*self._clients.values(), *self._retired)), None)
            client = _Sibling(path.parent, stager, **self._options)
            assert client.stager
            client.stager.arrangement = self._arrangement
            client.stager.takes_state_dicts = True
            _live.add(self)
        self._clients[path.parent] = client
        if len(self._clients) > _OPEN_ROOTS:
            self._retired.append(self._clients.pop(next(iter(self._clients))))
        for old in list(self._retired):
            old.wait()
            if not old.is_stuck():  # Or its daemon may still be reading the shared buffers.
                self._retired.remove(old)
                old.close()
        return client

    def _enqueue(self, task: Callable[[], None]) -> futures.Future[None]:
        future = self._thread.submit(task)
        self._last_task = self._thread.submit(lambda: None)  # This one is never cancelled.
        return future

    def _finish(self, inner: Save, save: Save, path: Place) -> None:
        try:
            checkpoint = inner.result()
            if isinstance(path, Path):
                checkpoint = self._take_place(checkpoint, path)
        except Exception as error:
            self._last_failed = True
            if isinstance(path, Path):
                places.release(path)
            save.set_exception(error)
        else:
            self._last_failed = False
            save.staged_seconds, save.durable_seconds = inner.staged_seconds, inner.durable_seconds
            save.set_result(checkpoint)

    def _take_place(self, checkpoint: Checkpoint, path: Path) -> Checkpoint:
        try:
            if self.ranks.rank == 0:
                places.take(checkpoint, path, self._stock)
            else:
                places.await_taking(checkpoint, path)
        except (OSError, CheckpointError) as error:
            if checkpoint.path == path:
                _log.warning("What was at %s is kept beside it: %s", path, error)
            else:
                failure = SaveError(
                    f"{path} is taken, so the save is at {checkpoint.path}: {error}"
                )
                _log.error("%s", failure)
                raise failure from error
        return replace(checkpoint, path=path)

    def _raise_unobserved(self, ended: list[Save]) -> None:
        self._saves = {save: path for save, path in self._saves.items() if save not in ended}
        for error in [save.exception() for save in ended if not save.observed]:
            if error:
                raise error


def check_options(options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - _OPTIONS):
        raise ValueError(
            f"An integration cannot take the option {unknown[0]!r}, only "
            f"{', '.join(_OPTIONS)}. The framework's own settings say what to keep."
        )


def place_of(path: AnyPath) -> Place:
    return to_place(path).resolve()


def absolute(path: AnyPath) -> Path:
    """The path itself is not followed, if it is a link."""
    if not isinstance(place := to_place(path), Path):
        raise CheckpointError(
            f"This framework looks for its checkpoints by name, and in a bucket they have other "
            f"names. Give it a folder in place of {place}."
        )
    return place.resolve() if place.name == ".." else place.parent.resolve() / place.name


def step_in(path: Place) -> int:
    """For frameworks that give only a path: the last number near its end."""
    numbers = re.findall(r"(?<!\d)\d{1,18}(?!\d)", "/".join(path.parts[-3:]))
    return int(numbers[-1]) if numbers else 0


def await_saves() -> None:
    """Before a load: let this process's saves end, so that none is missed or half there."""
    for each in list(_live):
        each.join()


@atexit.register
def _close_all() -> None:
    """By now the interpreter has waited for the saves. This frees the daemon, and reports."""
    for each in list(_live):
        each.close()
