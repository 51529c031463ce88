"""The one hook on every optimizer's step. It fences deferred copies, and samples GPU memory."""

import os
from functools import cache, wraps
from typing import Any, Protocol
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
# A child has no thread to finish the copies, and cannot change its parent's tensors.
os.register_at_fork(after_in_child=_fenced.clear)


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


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    _progress.note(optimizer)
    closure: Any = kwargs.get("closure", args[1] if len(args) == 2 else None)
    has_closure = bool(_fenced) and callable(closure)
    # Lightning runs forward and backward in the closure. torch's own optimizers call that before
    # they change anything, so the copy can go on behind it.
    if not (has_closure and type(optimizer).step.__module__.startswith("torch.optim.")):
        fence()
    if not has_closure:
        return None

    @wraps(closure)
    def fenced_closure(*its_args: Any, **its_kwargs: Any) -> Any:
        loss = closure(*its_args, **its_kwargs)
        fence()
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": fenced_closure}
    return (args[0], fenced_closure), kwargs
