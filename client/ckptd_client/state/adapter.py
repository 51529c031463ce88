"""PEFT models: which of their tensors make the adapter, and which base it was trained on."""

import copy
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ckptd_client.state.codecs import dtype_name
from ckptd_client.state.modules import survey, unwrapped
from ckptd_client.state.notes import EMBEDDING, SCALING, Notes, Sample
from ckptd_client.state.tensors import UnsupportedError, localize

_SAMPLED_TENSORS = 64
_SAMPLED_VALUES = 4
_PEFT_PREFIX = "base_model.model."


class Adapter(nn.Module):
    """In a state, stands for a PEFT model without its frozen base.

    It saves the adapters, `modules_to_save`, whatever else is or has been trainable, and running
    statistics. It loads only onto the base that it was saved from.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if not is_peft(unwrapped(model)):
            raise TypeError(
                f"Adapter takes a PEFT model, not a {type(model).__name__}. Pass what "
                "get_peft_model returned, or put the model itself in the state."
            )
        self._adapted = model
        self._also: Collection[object] = ()

    def widened(self, names: Collection[object]) -> "Adapter":
        """With those of the base's tensors too. PEFT's own files may hold its embeddings."""
        wider = Adapter(self._adapted)
        wider._also = names
        return wider

    def state_dict(self, *, keep_vars: bool = False) -> dict[str, Any]:  # type: ignore[override]
        state, found = survey(self._adapted)
        names = [entry.name for entry in found.entries]
        ours = describe(unwrapped(self), dict(zip(names, state.values(), strict=True))).saved
        return {
            key: value if keep_vars or not isinstance(value, torch.Tensor) else value.detach()
            for name, (key, value) in zip(names, state.items(), strict=True)
            if name in ours or name in self._also
        }

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if strict and (odd := state_dict.keys() ^ self.state_dict().keys()):
            raise RuntimeError(f"The state dict and the adapter differ in {sorted(odd)[:5]}.")
        return self._adapted.load_state_dict(state_dict, strict=False, assign=assign)


@dataclass
class Description:
    # Of `peft_config` and the active adapter's name, to tell when this is out of date.
    configs: Any = None
    saved: set[str] = field(default_factory=set)
    config: dict[str, Any] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)


_descriptions: WeakKeyDictionary[nn.Module, Description] = WeakKeyDictionary()


def is_peft(model: nn.Module) -> bool:
    return isinstance(getattr(model, "peft_config", None), dict)


def describe(model: Any, state: dict[str, Any] | None = None) -> Description:
    """`model` is unwrapped, and `state` is by unwrapped names. It needs no other rank."""
    state = state_of(model) if state is None else state
    known = _descriptions.get(model, Description())
    trainable = {name for name, value in state.items() if getattr(value, "requires_grad", False)}
    configs = model.peft_config, _active(model), _is_merged(model)
    if known.configs != configs or not trainable <= known.saved:
        known = _describe(model, state, (trainable | known.saved) & state.keys())
        known.configs = copy.deepcopy(configs)
        _descriptions[model] = known
    return known


def objection(module: nn.Module, config: dict[str, Any], notes: Notes) -> str | None:
    """Why an adapter that was saved with this config and these notes does not fit the model."""
    ours = describe(model := unwrapped(module)).config
    for name in SCALING:
        if name in config and ours.get(name) != config[name]:
            return f"its {name} is {ours.get(name)!r} here, and {config[name]!r} as saved"
    if not isinstance(module, Adapter):
        is_unlike = bool(config) and notes.is_merged != _is_merged(model)
        return (
            "its adapter is merged on one side only. Call merge_adapter or unmerge_adapter"
            if is_unlike
            else None
        )
    saved, state = config.get("base_model_name_or_path"), state_of(model)
    for name, sample in notes.base.items():
        found = _sample(state.get(name))
        if name not in state or (found and not agree(found, sample)):
            return (
                f"it was trained on another base model ({saved or 'unnamed'}), as {name} shows. "
                "If the base makes that at random, seed it, or name it in modules_to_save"
            )
    return None


def _describe(model: Any, state: dict[str, Any], trained: set[str]) -> Description:
    (active, *more), notes = _active(model), Notes(is_merged=_is_merged(model))
    names = {}
    for adapter in model.peft_config:
        names[adapter], obstacle = _file_names(model, state, adapter)
        if adapter == active:
            notes.adapter_obstacle = "several adapters are active at once" if more else obstacle
    of_adapters = {name for each in names.values() for name in each}
    of_others = re.compile(
        "|".join(rf"\.{re.escape(a)}(\.|$)" for a in names if a != active) or "$^"
    )
    statistics = {
        name
        for name in state
        if name.rpartition(".")[2] in ("running_mean", "running_var", "num_batches_tracked")
    }
    saved = trained | statistics | of_adapters | _resized_embeddings(model, state)
    prefix = "" if hasattr(model, "get_base_model") else _PEFT_PREFIX
    extras = {n: n for n in state if n in saved - of_adapters and not of_others.search(n)}
    notes.adapter_names = {n: prefix + each for n, each in (names[active] | extras).items()}
    frozen = [n for n, value in state.items() if isinstance(value, nn.Parameter) and n not in saved]
    sampled = [*frozen[:: len(frozen) // _SAMPLED_TENSORS + 1], *filter(EMBEDDING.search, frozen)]
    for name in [] if notes.is_merged else sampled:
        if sample := _sample(state[name]):
            notes.base[name] = sample
    return Description(None, saved, _config(model, active), notes)


def _file_names(model: Any, state: dict[str, Any], adapter: str) -> tuple[dict[str, str], str]:
    """PEFT's name for each of an adapter's tensors, and why its file needs more, if it does."""
    from peft import get_peft_model_state_dict

    config = model.peft_config[adapter]
    obstacle = f"PEFT computes part of the file for this {config.peft_type.value} adapter"
    own = {name: name for name in state if re.search(rf"\.{re.escape(adapter)}(\.|$)", name)}
    if config.is_prompt_learning:
        is_table = list(own) == [f"prompt_encoder.{adapter}.embedding.weight"]
        return (dict.fromkeys(own, "prompt_embeddings"), "") if is_table else (own, obstacle)
    # Under its tensor parallelism it would gather, and one rank must not.
    if not any(hasattr(module, "_tp_info") for module in model.modules()):
        select = partial(
            get_peft_model_state_dict, model, adapter_name=adapter, save_embedding_layers=False
        )
        if names := renaming(state, select):
            return names, ""
    return own, obstacle


def renaming(state: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, str] | None:
    """The names that `convert` gives tensors, unless it computes any. It gets none with values."""
    blanks = {
        name: torch.empty(value.shape, device="meta")
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    names = {id(blank): name for name, blank in blanks.items()}
    with suppress(Exception):  # Whatever it raises for want of values.
        return {names[id(blank)]: name for name, blank in convert(dict(blanks)).items()}
    return None


def _resized_embeddings(model: Any, state: dict[str, Any]) -> set[str]:
    """New rows are random, so the base model cannot supply them even if they are frozen."""
    with suppress(OSError, ValueError, AttributeError):
        base, _ = model.config.get_config_dict(model.name_or_path, local_files_only=True)
        rows = model.config.get_text_config().vocab_size
        if (base.get("text_config") or base).get("vocab_size", rows) != rows:
            return {name for name, value in state.items() if value.shape[:1] == (rows,)}
    return set()


def _config(model: Any, adapter: str) -> dict[str, Any]:
    config: dict[str, Any] = model.peft_config[adapter].to_dict()
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config["inference_mode"] = True
    config["base_model_name_or_path"] = config.get("base_model_name_or_path") or (
        getattr(base, "name_or_path", None) or None
    )
    if config.get("task_type") is None:
        kind = next(k for k in type(base).__mro__ if not k.__module__.startswith("torch.distr"))
        config["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    return config


def _active(model: Any) -> list[str]:
    names = model.active_adapters
    return list(names() if callable(names) else names)


def _is_merged(model: nn.Module) -> bool:
    layers = (module for module in model.modules() if "merged_adapters" in vars(module))
    return any(layer.merged_adapters for layer in islice(layers, 1))


def state_of(model: nn.Module) -> dict[str, Any]:
    state, found = survey(model)
    return {entry.name: value for entry, value in zip(found.entries, state.values(), strict=True)}


def _sample(tensor: Any) -> Sample | None:
    """A tensor's first values, and those of its last row, as far as this rank holds them."""
    with suppress(UnsupportedError):
        for offset, piece in localize(tensor).pieces[:1]:
            if piece.is_floating_point() and piece.ndim and piece.numel() and not any(offset):
                rows = piece.detach().view(1, -1) if piece.ndim == 1 else piece.detach().flatten(1)
                is_whole = piece.shape == tensor.shape
                values = rows[:, :_SAMPLED_VALUES][[0, -1] if is_whole else [0]].flatten()
                return Sample(dtype_name(piece.dtype), values.double().nan_to_num().tolist())
    return None


def agree(a: Sample, b: Sample) -> bool:
    """The same base may have been loaded in another precision."""
    slack = 0 if a.dtype == b.dtype else 2**-7
    pairs = zip(a.values, b.values, strict=False)
    return all(abs(x - y) <= slack * (abs(x) + 1e-4) for x, y in pairs)
