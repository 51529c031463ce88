"""`export_hf`: after a commit, a process of low priority makes the Hugging Face folder."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager, suppress

from ckptd.catalog import holds, pruning
from ckptd.errors import CheckpointError, SaveError
from ckptd.format.names import SaveId
from ckptd.storage import Place, Storage, open_storage
from ckptd_client.saving.save import Save

_log = logging.getLogger("ckptd")
# The priority drops before torch is imported, which takes seconds.
_PROGRAM = "import os; os.nice(19); from ckptd_client.conversion.exporter import main; main()"


class Exports:
    """They run one at a time, in the order of their saves."""

    def __init__(self, root: Place) -> None:
        self._root = root
        self._unreported: list[futures.Future[Place]] = []

    def begin(self, save: Save, save_id: SaveId, dest: Place, overwrite: bool) -> None:
        earlier = self._unreported = [e for e in self._unreported if not e.done() or e.exception()]
        exported = save.exported = futures.Future()
        exported.set_running_or_notify_cancel()
        self._unreported = [*earlier, exported]

        def run() -> None:
            try:
                with holding(open_storage(self._root), save_id):
                    futures.wait(earlier)
                    # Asking the Save itself would count as the user having seen its failure.
                    if futures.Future.exception(save):
                        raise _NoCommitError(
                            f"Step {save.step} did not commit, so was not exported."
                        )
                    self._export(save, save_id, dest, overwrite)
            except _NoCommitError as error:
                exported.set_exception(error)
            except Exception as error:
                failure = SaveError(f"Step {save.step} was saved, but its export failed: {error}")
                _log.error("%s", failure)
                exported.set_exception(failure)
            else:
                exported.set_result(dest)

        threading.Thread(target=run, name="ckptd-export", daemon=False).start()

    def join(self) -> None:
        futures.wait(self._unreported)

    def raise_unreported(self) -> None:
        ended, self._unreported = self._unreported, []
        for error in filter(None, (each.exception() for each in ended)):
            if not isinstance(error, _NoCommitError):
                raise error

    def _export(self, save: Save, save_id: SaveId, dest: Place, overwrite: bool) -> None:
        result = subprocess.run(
            [sys.executable, "-P", "-c", _PROGRAM, self._root, str(save_id), dest, "1" * overwrite],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # It can then finish without the trainer.
            errors="backslashreplace",
        )
        said = result.stdout.strip()
        if result.returncode:
            raise CheckpointError(said or f"its process ended with status {result.returncode}.")
        if said:
            _log.warning("The export of step %d: %s", save.step, said)


class _NoCommitError(SaveError):
    """The save's own failure is the one to report."""


@contextmanager
def holding(storage: Storage, save_id: SaveId) -> Iterator[None]:
    """Keep up the hold that the daemon placed before its vote, and release it at the end."""
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(holds.HOLD_SECONDS / 10):
            with suppress(OSError):
                holds.hold(storage, save_id)

    (thread := threading.Thread(target=renew, name="ckptd-hold", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(OSError, CheckpointError):
            pruning.release(storage, save_id)
