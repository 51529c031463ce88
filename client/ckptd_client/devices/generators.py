"""The random generator of the current accelerator, of whichever kind torch was built for."""

from collections.abc import Mapping
from typing import Any

import torch


def accelerator_states() -> dict[str, torch.Tensor]:
    """The generator's state under its device type, or nothing if no accelerator is in use."""
    return {
        kind: module.get_rng_state()
        for kind, module in _backends().items()
        if getattr(module, "is_initialized", module.is_available)()
    }


def restore_accelerator(states: Mapping[str, torch.Tensor]) -> None:
    """Restore what `accelerator_states` gave, if this machine has that kind of device."""
    for kind, module in _backends().items():
        if kind in states and module.is_available():
            # This starts the backend. Left lazy, the state would be overruled by an earlier seed.
            module.get_rng_state()
            module.set_rng_state(states[kind])


def _backends() -> dict[str, Any]:
    device = torch.accelerator.current_accelerator()
    return {device.type: torch.get_device_module(device.type)} if device else {}
