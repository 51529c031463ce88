"""The future that `save_async` returns."""

from concurrent.futures import Future

from ckptd.catalog.listing import Checkpoint
from ckptd.storage import Place


class Save(Future[Checkpoint]):
    """Resolves when every rank's bytes are durable and the checkpoint is visible.

    It cannot be cancelled. `staged` resolves earlier, when this rank has handed everything to its
    daemon and the save no longer needs this process.
    """

    def __init__(self, step: int, nbytes: int) -> None:
        super().__init__()
        self.step = step
        # This rank's share of the tensors. The times count from the call, and are set as they pass.
        self.nbytes = nbytes
        self.blocked_seconds: float | None = None
        self.staged_seconds: float | None = None
        self.durable_seconds: float | None = None
        self.staged: Future[None] = Future()
        # With `export_hf`, on rank 0: resolves to the folder, once that is complete.
        self.exported: Future[Place] | None = None
        # Whether the caller has been told how it ended.
        self.observed = False
        self.set_running_or_notify_cancel()
        self.staged.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Checkpoint:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.observed = True
        return error
