"""`Client`: one rank's handle on a root of checkpoints."""

import _thread
import math
import operator
import os
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from types import TracebackType
from typing import Any, Self

from ckptd import protocol
from ckptd.catalog.runs import Run, claim_run
from ckptd.catalog.watch import DEFAULT_TIMEOUT
from ckptd.errors import CheckpointError, SaveError
from ckptd.format.names import is_name
from ckptd.format.retention import Best, Policy
from ckptd.storage import Place, Url, open_storage
from ckptd.storage.settings import from_environment
from ckptd_client.devices import Devices
from ckptd_client.link.link import Link
from ckptd_client.link.recall import recall
from ckptd_client.loading.inheritance import Inheritance
from ckptd_client.loading.load import Options, load_step
from ckptd_client.loading.report import LoadReport
from ckptd_client.loading.resume import resume
from ckptd_client.loading.saved import Rename
from ckptd_client.loading.strictness import Strict
from ckptd_client.ranks import Group, Ranks, is_in_world
from ckptd_client.saving.request import Call
from ckptd_client.saving.save import Save
from ckptd_client.saving.saver import Saver
from ckptd_client.staging.pool import SMALLEST_BUDGET, Pool
from ckptd_client.staging.stager import Stager


class Client:
    """Saves to, and resumes from, `root`: a folder, or an s3://, gs:// or az:// URL.

    Make one on every rank of `group` (default: the world, if there is one), and make the same
    calls on each, in the same order.

    Args:
        keep_last, keep_best, keep_every: After each commit, earlier checkpoints go unless they
            are among the last, or the best, or their step is a multiple. With none of these,
            nothing is ever deleted.
        overlap: A promise that between a save and the next `optimizer.step()`, nothing changes
            parameters or optimizer state. Those that find no room on the GPU are then copied
            behind forward and backward.
        distributed: If False, this process saves and loads alone.
        socket: Where the daemon listens. By default `$CKPTD_SOCKET`, else this user's standing
            daemon, else a private one that is started as needed.
        timeout: Seconds without progress after which a save fails.
        max_host_bytes: Shared memory for this rank's snapshots. By default, a share of what is
            available when it is allocated.
        max_device_bytes: GPU memory to borrow during a save. By default, what training never needs.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_best: Best | None = None,
        keep_every: int | None = None,
        overlap: bool = False,
        group: Group = None,
        distributed: bool = True,
        socket: str | os.PathLike[str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        max_host_bytes: int | None = None,
        max_device_bytes: int | None = None,
    ) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}.")
        if max_host_bytes is not None and max_host_bytes < SMALLEST_BUDGET:
            raise ValueError(f"max_host_bytes must be at least {SMALLEST_BUDGET}.")
        if operator.index(max_device_bytes or 0) < 0:
            raise ValueError("max_device_bytes must not be negative.")
        if distributed and not is_in_world() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise CheckpointError(
                "This process is one of several, but has no process group yet. Make the Client "
                "after init_process_group, or pass distributed=False to save alone."
            )
        self._policy = Policy(keep_last, keep_best, keep_every)
        self._pid = os.getpid()
        self._timeout = float(timeout)
        self.ranks = ranks = Ranks(group, distributed)
        umask = os.umask(0o077)
        os.umask(umask)
        self._storage = open_storage(root, umask)
        run = self._run = ranks.first(lambda: claim_run(self._storage))
        address, cpus = socket or os.environ.get("CKPTD_SOCKET"), ranks.node.cpus
        links: list[Link] = []
        try:
            ranks.each(lambda: links.append(Link(address, self._hello(run, umask), cpus)))
        except BaseException:
            for link in links:
                link.close()
            raise
        self._link = links[0]
        self._stager = self._open_stager(max_host_bytes, max_device_bytes, overlap)
        self._stager.pool.on_drop.append(self._link.forget)
        self._saver = Saver(self.root, ranks, self._link, self._stager)
        self._unclosed = weakref.finalize(
            self, _release_later, self._pid, self._saver, self._link, self._stager
        )
        self._unclosed.atexit = False

    @property
    def root(self) -> Place:
        return self._storage.root

    def save_async(
        self,
        step: int,
        state: Mapping[str, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
        name: str | None = None,
        overwrite: bool = False,
        export_hf: str | os.PathLike[str] | None = None,
    ) -> Save:
        """Snapshot `state` as it is now, and return while it is written.

        An earlier save's failure that nobody has seen is raised here, once this save has begun.

        Args:
            metrics: Numbers to list the checkpoint with.
            files: Relative paths and their bytes, to commit with the rest.
            name: The checkpoint's folder, in place of `step-00000100`.
            overwrite: Delete an earlier checkpoint of that name, once this one is in its place.
                By default it is kept, as `NAME.ID`. It also lets an export replace an earlier one.
            export_hf: A folder to export the model to, as `convert` would, after the commit.
        """
        self._check_open()
        return self._saver.save(Call(step, state, metrics, files, name, overwrite, export_hf))

    def prepare(self, state: Mapping[str, Any]) -> None:
        """Allocate and pin what saving `state` needs, so that the first save is a quick one.

        An optimizer has no state until it has stepped, so call this after a step or a resume.
        """
        self._check_open()
        self._saver.prepare(state)

    def fence(self) -> None:
        """With `overlap`, call this before changing parameters other than by `optimizer.step()`."""
        self._check_open()
        self._stager.fence()

    def wait(self) -> None:
        """Wait for every save and export so far, and raise any failure that nobody has seen."""
        self._check_open()
        self._saver.join()
        self._saver.exports.join()
        self._saver.raise_unobserved()
        self._saver.exports.raise_unreported()

    def remove(self, name: str) -> None:
        """Delete the checkpoint of that name, unless it is pinned, once the saves in flight have
        committed. If one of them fails, or the last one did, it stays. `wait` covers this.
        """
        self._check_open()
        if not (isinstance(name, str) and is_name(name)):
            raise ValueError(f"{name!r} is not the name of a folder in the root.")
        if self.ranks.rank == 0:
            self._saver.remove(name)

    def resume(
        self, state: MutableMapping[str, Any], *, strict: Strict = True, rename: Rename = None
    ) -> LoadReport | None:
        """Let saves in flight finish, then load the latest sound checkpoint, the same on all ranks.

        Returns None only if the root holds no checkpoint. See `load` for the arguments.
        """
        with self._loading(strict, rename) as options:
            return resume(self._storage, state, options, self._timeout)

    def load(
        self,
        state: MutableMapping[str, Any],
        step: int | None = None,
        *,
        strict: Strict = True,
        rename: Rename = None,
    ) -> LoadReport:
        """Load that step, or the latest. Unlike `resume`, it never falls back on another."""
        step = None if step is None else operator.index(step)
        with self._loading(strict, rename) as options:
            return load_step(self._storage, step, state, options)

    def close(self) -> None:
        """Wait for every save, release all memory, and raise any failure that nobody has seen."""
        if not self._unclosed.alive or self._pid != os.getpid():
            return
        self._saver.join()
        missed_save = False
        with suppress(SaveError):  # A daemon that is gone by now has nothing of ours to lose.
            missed_save = self.ranks.size > 1 and self._link.leave()
        self._link.say_goodbye()
        self._release()
        self._saver.exports.join()
        self._saver.raise_unobserved()
        self._saver.exports.raise_unreported()
        if missed_save:
            raise SaveError(
                f"Other ranks made a save that rank {self.ranks.rank} never did, so it failed. "
                "Call save_async on every rank, or pass distributed=False to save from one."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif self._unclosed.alive and self._pid == os.getpid():
            # Other ranks may be dead, so only this rank's bytes are worth waiting for. A lone
            # rank's commit is a moment away.
            self._saver.join() if self.ranks.size == 1 else self._saver.wait_for_votes()
            self._release()
            self._saver.join()

    def _open_stager(
        self, max_host_bytes: int | None, max_device_bytes: int | None, overlap: bool
    ) -> Stager:
        devices = Devices(self.ranks.node.cores, self._timeout)
        pool = Pool(devices, max_host_bytes and int(max_host_bytes), self.ranks.node.ranks)
        return Stager(self.ranks.rank, devices, pool, max_device_bytes, overlap)

    def _hello(self, run: Run, umask: int) -> protocol.Hello:
        return protocol.Hello(
            version=protocol.VERSION,
            pid=self._pid,
            root=os.fsencode(self.root),
            run=run.number,
            token=run.token,
            rank=self.ranks.rank,
            world_size=self.ranks.size,
            umask=umask,
            timeout=self._timeout,
            policy=self._policy,
            counter=0,
            settings=from_environment(self.root.scheme) if isinstance(self.root, Url) else {},
        )

    @contextmanager
    def _loading(self, strict: Strict, rename: Rename) -> Iterator[Options]:
        self._check_open()
        self._saver.join()
        self.ranks.each(self._link.settle)
        with closing(Inheritance(partial(recall, self._link.address, self.root))) as inheritance:
            yield Options(self.ranks, strict, rename, inheritance, self._timeout)
            self._stager.pool.inherit(inheritance.claim(self.ranks))

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise CheckpointError("A Client does not survive a fork. Make one in this process.")
        if not self._unclosed.alive:
            raise CheckpointError("This Client is closed. Make a new one.")

    def _release(self) -> None:
        self._unclosed.detach()
        _let_go(self._link, self._stager)


def _let_go(link: Link, stager: Stager) -> None:
    link.close()
    stager.pool.on_drop.remove(link.forget)
    if not stager.pool.on_drop:  # No other Client shares it.
        stager.close()


def _release_later(pid: int, saver: Saver, link: Link, stager: Stager) -> None:
    """Free a Client that was dropped without `close`, once its saves have ended."""

    def release() -> None:
        saver.join()
        link.say_goodbye()
        _let_go(link, stager)

    if pid == os.getpid():
        _thread.start_new_thread(release, ())  # Takes no lock, so it is safe inside a collection.
