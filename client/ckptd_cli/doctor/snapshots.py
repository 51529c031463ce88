"""Racing a snapshot against the optimizer steps on either side of it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from ckptd_cli.doctor import devices
from ckptd_cli.doctor.clients import Clients
from ckptd_cli.doctor.findings import Finding, failed, ok

_STATE_BYTES = 96 * 10**6
_PARAMETERS = 8
# An fp32 weight, and AdamW's two moments.
_BYTES_FOR_A_WEIGHT = 12
_REMEDY = (
    "Do not train with this setup. If other GPUs pass, have this one tested. Otherwise report it "
    "to ckptd's maintainers, with the output of --json."
)


class _Mode(NamedTuple):
    name: str
    overlap: bool
    max_device_bytes: int


_MODES = {
    "cuda": [
        _Mode("through scratch", False, devices.AMPLE_SCRATCH_BYTES),
        _Mode("straight to the host", False, 0),
        _Mode("with overlap and scratch", True, devices.AMPLE_SCRATCH_BYTES),
        _Mode("with overlap alone", True, 0),
    ],
    "cpu": [_Mode("by default", False, 0), _Mode("with overlap", True, 0)],
}


class _Training:
    """A model whose every weight and moment changes at each step. `overlap` defers only such."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        length = max(nbytes // _BYTES_FOR_A_WEIGHT // _PARAMETERS, 1)
        self._model = nn.ParameterList(
            nn.Parameter(torch.rand(length, device=device)) for _ in range(_PARAMETERS)
        )
        self._optimizer = torch.optim.AdamW(self._model.parameters(), fused=True)
        self.state = {"model": self._model, "optimizer": self._optimizer}

    def step(self) -> None:
        for parameter in self._model.parameters():
            if parameter.grad is None:
                parameter.grad = torch.rand_like(parameter)
        self._optimizer.step()

    def tensors(self) -> list[torch.Tensor]:
        found = []
        for parameter in self._model.parameters():
            moments = self._optimizer.state[parameter]
            found += [parameter.detach(), *(moments[name] for name in sorted(moments))]
        return found


def check_snapshots(clients: Clients, device: torch.device) -> Iterator[Finding]:
    devices.select(device)
    training = _Training(device, min(clients.state_bytes(device), _STATE_BYTES))
    exact = []
    for mode in _MODES[device.type]:
        clients.watchdog.progress()
        if wrong := _race(clients, device, training, mode):
            yield failed(
                f"A save {mode.name} is WRONG: once loaded, {{wrong}} of {{tensors}} tensors "
                "differ from what they were at the call.",
                _REMEDY,
                wrong=wrong,
                tensors=len(training.tensors()),
            )
        else:
            exact.append(mode.name)
    if exact:
        yield ok(f"Exact between two fused optimizer steps: {', '.join(exact)}.")


def _race(clients: Clients, device: torch.device, training: _Training, mode: _Mode) -> int:
    """Return how many tensors a checkpoint got wrong.

    On a GPU the step before the save has yet to run at the call, so a copy that starts early is
    stale. The step after it is queued at once, so a copy that ends late is torn.
    """
    with clients.open(
        f"snapshot-{clients.world.rank}",
        distributed=False,
        overlap=mode.overlap,
        max_device_bytes=mode.max_device_bytes,
    ) as client:
        # Allocating, pinning and a kernel's first launch can all wait for the device, which would
        # end the race before it began.
        training.step()
        expected = [tensor.clone() for tensor in training.tensors()]
        client.prepare(training.state)

        devices.keep_busy(device)
        training.step()
        for copy, tensor in zip(expected, training.tensors(), strict=True):
            copy.copy_(tensor)
        save = client.save_async(1, training.state)
        training.step()

        clients.wait(save)
        client.load(training.state)
    pairs = zip(training.tensors(), expected, strict=True)
    return sum(not torch.equal(loaded, copy) for loaded, copy in pairs)
