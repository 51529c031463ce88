"""Which of a model's entries are averaged, and which inputs cannot be."""

from dataclasses import replace
from typing import Any

import torch

from ckptd.errors import CheckpointError, MismatchError
from ckptd.format.names import dotted
from ckptd_client.conversion.alignment import aligned_weights
from ckptd_client.conversion.contents import EXTRA_STATE, Contents
from ckptd_client.conversion.recipes import ORDINARY_FLOATS, terms_of
from ckptd_client.formats.standins import map_tensors, stand_in
from ckptd_client.state.adapter import agree
from ckptd_client.state.notes import ADAPTER_CONFIG, CONFIG, SCALING


def blend(inputs: list[Contents], shares: list[float]) -> Contents:
    newest = max(range(len(inputs)), key=lambda n: (inputs[n].step, n))
    model, found = inputs[newest], aligned_weights(inputs)
    for other, its_weights in zip(inputs, found, strict=True):
        _check_alike(model, found[newest], other, its_weights)
    made: dict[tuple[int, ...], torch.Tensor] = {}
    blended = dict(found[newest])
    for name, value in found[newest].items():
        if not _is_averaged(name, value):
            continue
        if value.dtype not in ORDINARY_FLOATS and not value.is_complex():
            raise _quantized(model, f"{name} is {value.dtype}")
        tensors = [each[name] for each in found]
        terms = [
            terms_of(tensor)[0]._replace(weight=share)
            for tensor, share in zip(tensors, shares, strict=True)
            if share
        ]
        mean = stand_in(value.shape, value.dtype, terms)
        blended[name] = made.setdefault(tuple(map(id, tensors)), mean)
    if model.weights.keys() == blended.keys():  # Then it can keep its nesting, and its metadata.
        blended = map_tensors(model.state[model.item], lambda t, key: blended.get(dotted(key), t))
    files = {p: data for p, data in model.files.items() if not p.endswith("trainer_state.json")}
    return replace(model, state={model.item: blended}, files=files)


def _is_extra(name: str) -> bool:
    return EXTRA_STATE in name.split(".")


def _is_averaged(name: str, value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    return is_float and not _is_extra(name)


def _check_alike(a: Contents, ours: dict[str, Any], b: Contents, theirs: dict[str, Any]) -> None:
    def refuse(difference: str) -> MismatchError:
        return MismatchError(f"Cannot average {a.path} with {b.path}: {difference}.")

    if b.config(CONFIG).get("quantization_config"):
        raise _quantized(b, "its config says so")
    if odd := sorted(name for name in ours.keys() ^ theirs.keys() if not _is_extra(name)):
        raise refuse(f"{len(odd)} key(s) are in only one of them, such as {', '.join(odd[:5])}")
    for name in (name for name in ours if not _is_extra(name)):
        if (one := _kind(ours[name])) != (other := _kind(theirs[name])):
            raise refuse(f"{name} is {one} in one and {other} in the other")
    first, second = a.config(ADAPTER_CONFIG), b.config(ADAPTER_CONFIG)
    for setting in first.keys() & second.keys() & set(SCALING):
        if first[setting] != second[setting]:
            raise refuse(f"their adapters differ in {setting}")
    samples, others = a.notes.base, b.notes.base
    if first and not all(agree(samples[n], others[n]) for n in samples.keys() & others):
        raise refuse("their adapters were trained on different base models")


def _kind(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return "a plain value"
    numbers = "floats" if value.dtype in ORDINARY_FLOATS else str(value.dtype)
    return f"{numbers} of shape {tuple(value.shape)}"


def _quantized(contents: Contents, sign: str) -> CheckpointError:
    return CheckpointError(
        f"{contents.path} is quantized ({sign}), and such weights do not average. Use checkpoints "
        "from before the quantization."
    )
