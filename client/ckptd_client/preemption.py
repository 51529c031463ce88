"""Saving one last time when the job is told to end."""

import signal
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.distributed as dist

from ckptd.catalog.listing import Checkpoint
from ckptd_client.client import Client

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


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
        self._is_signalled = False
        self._handlers: list[Any] = []
        # A group of its own, on the CPU, so that asking never waits for a GPU.
        self._group = client.ranks.new_cpu_group()

    def __enter__(self) -> Self:
        self._handlers = [signal.signal(number, self._note) for number in _SIGNALS]
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in zip(_SIGNALS, self._handlers, strict=True):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def save_if_signalled(
        self, step: int, state: Mapping[str, Any], **options: Any
    ) -> Checkpoint | None:
        """Call this on every rank after each step. Once any rank has had a signal, all save that
        same step, wait for the commit, and get the checkpoint. `options` go to `save_async`.
        """
        anyone = torch.tensor(int(self._is_signalled), device="cpu")
        if self._group:
            dist.all_reduce(anyone, group=self._group)
        if not anyone:
            return None
        self._is_signalled = False
        return self._client.save_async(step, state, **options).result()

    def _note(self, *_: object) -> None:
        self._is_signalled = True
