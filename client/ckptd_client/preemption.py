"""Saving one last time when the job is told to end."""

import os
import signal
import threading
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from ckptd.catalog.listing import Checkpoint
from ckptd_client.client import Client

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# The handlers from before the `with` block, while this process is in one.
_displaced: dict[signal.Signals, Any] = {}


class Preemption:
    """Catches SIGTERM and SIGUSR1 within its `with` block. Make one on each of the client's ranks.

    with Client(root) as client, Preemption(client) as preemption:
        for step in steps:
            train_step()
            if preemption.save_if_signalled(step, state):
                break
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._caught = 0
        # A group of its own, on the CPU, so that asking never waits for a GPU.
        self._group = client.ranks.new_cpu_group()

    def __enter__(self) -> Self:
        for number in _SIGNALS:
            earlier = signal.signal(number, self._note)
            _displaced[number] = signal.SIG_DFL if earlier is None else earlier
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        while _displaced:
            signal.signal(*_displaced.popitem())
        if self._caught and kind is None:  # It came too late for a save, and is still meant.
            signal.raise_signal(self._caught)

    def save_if_signalled(
        self, step: int, state: Mapping[str, Any], **options: Any
    ) -> Checkpoint | None:
        """Call this on every rank after each step. Once any rank has had a signal, all save that
        same step, wait for the commit, and get the checkpoint. `options` go to `save_async`.
        """
        anyone = torch.tensor(self._caught, device="cpu")
        if self._group:
            dist.all_reduce(anyone, group=self._group)
        if not anyone:
            return None
        try:
            return self._client.save_async(step, state, **options).result()
        finally:
            self._caught = 0

    def _note(self, number: int, _: object) -> None:
        self._caught = number


def _screen_sigterm() -> None:
    """Whether this process is a loader's worker is known only by the time that a signal comes."""

    def screen() -> None:
        while sender := signal.sigwaitinfo([signal.SIGTERM]):
            if get_worker_info() is None:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
                signal.raise_signal(signal.SIGTERM)
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            elif sender.si_pid == os.getppid():  # That is how torch ends its workers.
                os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=screen, name="ckptd-sigterm", daemon=True).start()


def _after_fork() -> None:
    if _displaced:
        signal.signal(signal.SIGTERM, _displaced[signal.SIGTERM])
        _screen_sigterm()


os.register_at_fork(after_in_child=_after_fork)
