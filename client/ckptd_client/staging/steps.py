"""The one hook on every optimizer's step. It fences deferred copies, and sees training start."""

from collections import Counter
from functools import cache
from typing import Protocol
from weakref import WeakSet

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook

# The first step allocates the optimizer's state, so only the second shows the true peak of
# memory. One more allows for subclasses, whose steps call the hook twice.
_WARM_STEPS = 3


class Fenced(Protocol):
    def fence(self) -> None: ...


_fenced: WeakSet[Fenced] = WeakSet()
_steps: Counter[int] = Counter()


@cache
def watch_steps() -> None:
    # Never removed, since removing a hook while hooks run breaks the step.
    register_optimizer_step_pre_hook(_disable_dynamo(_before_step))


def fence_at_steps(stager: Fenced) -> None:
    watch_steps()
    _fenced.add(stager)


def fence_all() -> None:
    for stager in list(_fenced):
        stager.fence()


def is_warm() -> bool:
    return max(_steps.values(), default=0) >= _WARM_STEPS


def _before_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    _steps[id(optimizer)] += 1
    fence_all()
