"""The future that `save_async` returns."""

from concurrent.futures import Future

from ckptd.catalog.listing import Checkpoint


class Save(Future[Checkpoint]):
    """Resolves when every rank's bytes are durable and the checkpoint is visible.

    It cannot be cancelled. `staged` resolves earlier, when this rank has handed everything to its
    daemon and the save no longer needs this process.
    """

    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step
        self.staged: Future[None] = Future()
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
