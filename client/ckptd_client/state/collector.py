"""Keeping the garbage collector out of a walk over the state."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A walk makes several short-lived objects for each tensor. That is enough to set off a full
    collection, which takes a process that has imported torch a fifth of a second.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
