"""Device memory that holds a part between its capture and its drain."""

from weakref import WeakKeyDictionary

import torch

from ckptd_client.devices import Tensors
from ckptd_client.staging.plan import Part


class Scratch:
    """The memory goes back to torch's allocator between saves. The views of it are kept."""

    def __init__(self, device: torch.device) -> None:
        self.image = torch.empty(0, dtype=torch.uint8, device=device)
        self.storage = self.image.untyped_storage()
        self._views: list[Tensors] | None = None

    def views(self, part: Part) -> list[Tensors]:
        """Where each of the part's batches goes. Only while the storage has its memory."""
        if self._views is None:
            self.image.set_(self.storage, 0, (part.size,), (1,))
            self._views = part.views(self.image)
        return self._views


class ScratchCache:
    """Each part's Scratch while no snapshot has it. One that a failed save took never returns."""

    def __init__(self) -> None:
        self._idle: WeakKeyDictionary[Part, Scratch] = WeakKeyDictionary()

    def take(self, part: Part) -> Scratch:
        return self._idle.pop(part, None) or Scratch(part.device)

    def put(self, part: Part, scratch: Scratch) -> None:
        self._idle[part] = scratch
