"""What matching does at every entry, whether of a container or of a module."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from ckptd.errors import CheckpointError
from ckptd.format.names import Key, dotted
from ckptd_client.loading.report import MisfitError
from ckptd_client.loading.saved import Label, Saved
from ckptd_client.loading.targets import Targets
from ckptd_client.state.companions import is_processor
from ckptd_client.state.declarations import undeclared

# Runs once the tensors are read, and returns what is to stand in the live value's place.
Finish = Callable[[], Any]


class Visitor:
    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._absent: list[tuple[Key, Any]] = []

    def visit(
        self, match: Callable[..., Finish | None], live: Any, saved: Saved, key: Key, *more: Any
    ) -> Finish | None:
        """Return None if there is nothing to do after the tensors are read."""
        self._targets.wanted.add(key)
        if not saved.exists():
            if not is_processor(undeclared(live)):  # That was saved as files, and stays as it is.
                self._absent.append((key, live))
            return None
        finish = self._targets.attempt(key, match, live, saved, key, *more)
        return finish and partial(_finish_or_blame, finish, key)

    def report_absent(self) -> None:
        """After the walk, when it is known which tensors are filled through a tie."""
        for key, live in self._absent:
            if not self._targets.is_filled(live):
                self._targets.report("missing", key)
        self._absent.clear()

    def report_unwanted(self, saved: Saved, key: Key, labels: Collection[Label]) -> None:
        for label in saved.unwanted(labels):
            self._targets.report("unexpected", (*key, label))


def require_container(saved: Saved) -> None:
    if not saved.is_container():
        raise MisfitError("it has entries here, but was saved as a single tensor or value")


def _finish_or_blame(finish: Finish, key: Key) -> Any:
    try:
        return finish()
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{dotted(key)} did not accept what was saved for it: {error!r}. The state is now "
            "partly loaded. Make it as it was when saved, or leave it out."
        ) from error
