"""Laying a checkpoint out so that `from_pretrained` loads the folder itself."""

import logging
from typing import Any

from torch import nn

from ckptd.format.names import ADAPTER_SHARD
from ckptd_client.formats.foreign import MODEL
from ckptd_client.ranks import Ranks
from ckptd_client.staging.plan import Arrangement, Plan
from ckptd_client.state import adapter
from ckptd_client.state.modules import unwrapped
from ckptd_client.state.notes import to_json
from ckptd_client.state.tensors import is_dtensor

_log = logging.getLogger("ckptd")


class Pretrained:
    """For one model, as it is wrapped for training. Every rank makes the same calls."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self._inner: Any = unwrapped(model)
        self._is_peft = adapter.is_peft(self._inner)
        self._is_sharded = any(map(is_dtensor, model.state_dict().values()))
        self._as_peft_file = self._is_peft and not self._is_sharded and self._fits_one_file()
        self._plan: Plan | None = None
        self._homes: list[list[tuple[str, str]]] = [[] for _ in range(ranks.size)]
        self._index: dict[str, bytes] = {}
        self._item = adapter.Adapter(model) if self._is_peft else model
        single_file = (MODEL, ADAPTER_SHARD) if self._as_peft_file else None
        self.arrangement = Arrangement(not self._is_sharded, single_file)

    def state(self) -> dict[str, Any]:
        if not self._as_peft_file:
            return {MODEL: self._item}
        if self._ranks.rank:
            return {}
        live = adapter.state_of(self._inner)
        names = adapter.describe(self._inner, live).notes.adapter_names
        device, seen = live[next(iter(names))].device, set()
        tensors = {}
        for name, published in names.items():
            # PEFT wants a tensor under each of its names, and in one file.
            tensors[published] = live[name].detach().to(device, copy=id(live[name]) in seen)
            seen.add(id(live[name]))
        return {MODEL: tensors}

    def index(self, plan: Plan) -> dict[str, bytes]:
        """A collective. Gives rank 0 the file that tells Transformers where each tensor is."""
        if self._is_peft or self._is_sharded:
            return {}
        is_new, self._plan = plan is not self._plan, plan
        news = self._ranks.each(lambda: _homes(plan) if is_new else None)
        if self._ranks.rank == 0 and any(each is not None for each in news):
            self._homes = [
                old if new is None else new for old, new in zip(self._homes, news, strict=True)
            ]
            self._index = self._make_index()
        return self._index

    def _fits_one_file(self) -> bool:
        return len(self._inner.peft_config) == 1 and not (
            adapter.describe(self._inner).notes.adapter_obstacle
        )

    def _make_index(self) -> dict[str, bytes]:
        if any(len(dict(of_rank)) < len(of_rank) for of_rank in self._homes):
            _log.warning(
                "A tensor is too large for max_host_bytes and has to be cut, so from_pretrained "
                "cannot load these checkpoints in place. `ckpt convert --to hf` makes one it can."
            )
            return {}
        homes = {name: path for of_rank in reversed(self._homes) for name, path in of_rank}
        return {"model.safetensors.index.json": to_json({"metadata": {}, "weight_map": homes})}


def _homes(plan: Plan) -> list[tuple[str, str]]:
    parts = [part for part in plan.parts if part.path.startswith(f"{MODEL}/")]
    return [(name, part.path) for part in parts for name in part.names]
