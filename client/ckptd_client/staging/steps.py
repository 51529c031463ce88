"""The one hook on every optimizer's step. It fences deferred copies, and samples GPU memory."""

from functools import cache
from typing import Protocol
from weakref import WeakSet

from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ckptd_client.devices.headroom import sample_gpus

# The first step allocates the optimizer's state, so only the second shows the true peak of
# memory. One more allows for subclasses, whose steps call the hook twice.
WARM_STEPS = 3


class Fenced(Protocol):
    def fence(self) -> None: ...


class _Progress:
    """Counts training steps. One may step many optimizers, even one for each parameter."""

    def __init__(self) -> None:
        self.steps = 0
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self._in_this_step: set[int] = set()

    def note(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.add(optimizer)
            sample_gpus({p.device for group in optimizer.param_groups for p in group["params"]})
        if not self.steps or id(optimizer) in self._in_this_step:
            self.steps += 1
            self._in_this_step.clear()
            sample_gpus(())
        self._in_this_step.add(id(optimizer))


_fenced: WeakSet[Fenced] = WeakSet()
_progress = _Progress()


@cache
def watch_steps() -> None:
    # Never removed, since removing a hook while hooks run breaks the step.
    register_optimizer_step_pre_hook(_disable_dynamo(_before_step))


def fence_at_steps(stager: Fenced) -> None:
    _fenced.add(stager)


def fence() -> None:
    """With `overlap`, wait for the deferred copies of every save in this process."""
    for stager in list(_fenced):
        stager.fence()


def is_warm() -> bool:
    """Whether training has run long enough to show how much memory it needs."""
    return _progress.steps >= WARM_STEPS


def stepped_optimizers() -> list[Optimizer]:
    return list(_progress.optimizers)


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    _progress.note(optimizer)
    fence()
