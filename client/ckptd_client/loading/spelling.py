"""The other ways in which programs spell a model's keys: with a wrapper's prefix, without a
Hugging Face model's own, or as in the files of Transformers and PEFT.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from ckptd.format.names import BARE
from ckptd_client.formats.foreign import MODEL
from ckptd_client.loading.saved import Label, Saved
from ckptd_client.state import adapter
from ckptd_client.state.companions import is_pretrained, published_names
from ckptd_client.state.declarations import undeclared
from ckptd_client.state.modules import as_modules, unwrapped
from ckptd_client.state.tensors import TENSORS

# Longest first.
WRAPPER_PREFIXES = ("module._orig_mod.", "_orig_mod.module.", "module.", "_orig_mod.")
# PEFT saves a wrapped embedding a second time, under the names of its wrapper.
_PEFT_COPIES = r"\.(modules_to_save|original_module)\."


class Respelled(Saved):
    def __init__(self, saved: Saved, spelling: Mapping[Label, Label], stale: list[str]) -> None:
        super().__init__(saved.own, saved.others)
        self._saved = saved
        self._spelling = spelling
        self._stale = stale

    def child(self, label: Label) -> Saved:
        return self._saved.child(self._spelling.get(label, label))

    def unwanted(self, wanted: Collection[Label]) -> list[Label]:
        left = self._saved.unwanted({self._spelling.get(label, label) for label in wanted})
        return [n for n in left if not any(re.search(each, str(n)) for each in self._stale)]


def respell(
    saved: Saved, item: Label, labels: Sequence[Label], module: nn.Module | None = None
) -> Saved:
    """`saved` in the one spelling that finds most of `labels`. Their own wins a tie."""
    model = None if module is None else unwrapped(module)
    present = saved.all_labels()
    best: Mapping[Label, Label] = {}
    most = sum(label in present for label in labels)
    for spelling in _spellings(item, labels, model) if most < len(labels) else ():
        if (count := sum(spelling.get(label, label) in present for label in labels)) > most:
            best, most = spelling, count
    # Transformers lists the keys that old files have and the model no longer does.
    stale = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    return Respelled(saved, best, stale + [_PEFT_COPIES] * isinstance(module, adapter.Adapter))


def item_for_weights(state: Mapping[str, Any]) -> str:
    """The one place in a state where a state dict with no name of its own can be meant to go."""
    values = {name: undeclared(value) for name, value in state.items()}
    if any(isinstance(value, TENSORS) for value in values.values()) and MODEL not in state:
        return BARE
    names = [name for name, value in values.items() if as_modules(value)] or list(values)
    return names[0] if len(names) == 1 else MODEL


def _spellings(item: Label, labels: Sequence[Label], model: Any) -> Iterator[Mapping[Any, str]]:
    own = f"{getattr(model, 'base_model_prefix', '')}."
    for prefix in ("", f"{item}.", own, *WRAPPER_PREFIXES):
        yield {label: f"{prefix}{label}" for label in labels}
    yield {label: str(label).removeprefix(own) for label in labels}
    if model is not None and adapter.is_peft(model):
        yield adapter.describe(model).notes.adapter_names
    elif is_pretrained(model):
        yield published_names(model)
        old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
        for prefix in ("", own):
            yield {n: prefix + re.sub("|".join(old), lambda m: old[m[0]], str(n)) for n in labels}
