"""A model's weights and files under the names that Transformers and PEFT know them by."""

import logging
import re
from typing import Any

import torch

from ckptd.errors import CheckpointError
from ckptd.format.names import item_folder
from ckptd_client.conversion.comparison import examine
from ckptd_client.conversion.contents import Contents
from ckptd_client.formats.foreign import STATE_DICTS
from ckptd_client.formats.opening import MODEL_FOLDER
from ckptd_client.state.notes import ADAPTER_CONFIG, CONFIG, EMBEDDING, NOTES

_log = logging.getLogger("ckptd")
_HEAD = "lm_head.weight"
# A live model has its adapter's name in each key.
_NAMED_LORA = re.compile(r"(\.lora_[AB])\.[^.]+(?=\.(weight|bias)$)")
_PROCESSOR_FILES = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_NOT_FOR_PUBLISHING = (NOTES, "trainer_state.json", "training_args.json")


def is_adapter(contents: Contents) -> bool:
    return contents.own_file(ADAPTER_CONFIG) is not None


def adapter_weights(contents: Contents) -> dict[str, Any]:
    weights, notes = contents.weights, contents.notes
    if notes.adapter_obstacle:
        raise CheckpointError(
            f"Cannot make an adapter folder of {contents.path}: {notes.adapter_obstacle}. Load it "
            "into its model, and call save_pretrained."
        )
    config = contents.config(ADAPTER_CONFIG)
    if any(".lora_" in name for name in weights) and config.get("lora_alpha") is None:
        raise CheckpointError(
            f"{contents.path} has LoRA weights, but no {ADAPTER_CONFIG} that gives their "
            "lora_alpha, without which they mean nothing. Name a folder that has one with --config."
        )
    if notes.adapter_names and notes.adapter_names.keys() <= weights.keys():
        return {published: weights[name] for name, published in notes.adapter_names.items()}
    if not any(_NAMED_LORA.search(name) or "default" in name.split(".") for name in weights):
        return weights
    # The state dict of a live model, saved by another program.
    is_plain = config.get("bias", "none") == "none" and not config.get("trainable_token_indices")
    if config.get("peft_type", "LORA") != "LORA" or not is_plain:
        raise CheckpointError(
            f"Only PEFT knows which tensors of {contents.path} make this kind of adapter. Load it "
            "into its model, and call save_pretrained."
        )
    is_whole = any(".base_layer." in name for name in weights)
    kept = [n for n in weights if not is_whole or ".lora_" in n or ".modules_to_save." in n]
    named = {_without_adapter_name(name): weights[name] for name in kept}
    if len(named) < len(kept):
        raise CheckpointError(
            f"{contents.path} has several adapters, and does not say which is in use. Load it into "
            "its model, and call save_pretrained."
        )
    if is_whole:
        _log.warning(
            "The base model in %s is left out. The adapter is wrong if any of that was trained or "
            "resized.",
            contents.path,
        )
    return named


def model_weights(contents: Contents) -> dict[str, Any]:
    """Without the tensors that the model will tie to others when it loads."""
    weights = contents.weights
    if is_adapter(contents) or any(".lora_A." in name for name in weights):
        return adapter_weights(contents)
    ties = {
        name: other
        for name, other in (_ties_in_config(contents, weights) | contents.notes.tied).items()
        if name in weights and other in weights
    }
    for name, other in ties.items():
        pair = [weights[name], weights[other]]
        if pair[0] is not pair[1] and (
            pair[0].shape != pair[1].shape or examine([pair])[0].distance.differing
        ):
            raise CheckpointError(
                f"The config of {contents.path} ties {name} to {other}, but they differ. Set "
                "tie_word_embeddings to false in a copy of the config, and name its folder with "
                "--config."
            )
    prefix, *others = {name.partition(".")[0] for name in weights} or {""}
    if contents.item in STATE_DICTS and not others:
        _log.warning(
            "Every key begins with %r. If the model's own do not, use --item %s.%s.",
            *(prefix, contents.item, prefix),
        )
    return published(contents, {n: value for n, value in weights.items() if n not in ties})


def published(contents: Contents, weights: dict[str, Any]) -> dict[str, Any]:
    names = contents.notes.published_names
    return {names.get(name, name): value for name, value in weights.items()}


def companion_files(contents: Contents) -> dict[str, bytes]:
    """The checkpoint's own files, those of its tokenizer or processor, and those of the item."""
    own = _files_in(contents, item_folder(contents.item))
    marked = [path.rpartition("/") for path in contents.files]
    folders = {folder for folder, _, name in marked if folder and name in _PROCESSOR_FILES}
    if own.keys() & _PROCESSOR_FILES:
        folders.clear()
    usual = folders & {"tokenizer", "processor"}
    of_processors: dict[str, bytes] = {}
    for folder in sorted(usual or folders):
        for name, data in _files_in(contents, folder).items():
            if of_processors.setdefault(name, data) != data and not usual:
                raise CheckpointError(
                    f"{contents.path} has several tokenizers: {', '.join(sorted(folders))}. Name "
                    "the folder of the one to export with --config."
                )
    found = {p: data for p, data in contents.files.items() if _is_at_the_top(p)}
    found |= of_processors | own
    return {name: data for name, data in found.items() if name not in _NOT_FOR_PUBLISHING}


def _files_in(contents: Contents, folder: str) -> dict[str, bytes]:
    files = contents.files.items()
    return {p.removeprefix(f"{folder}/"): data for p, data in files if p.startswith(f"{folder}/")}


def _is_at_the_top(path: str) -> bool:
    return "/" not in path or bool(MODEL_FOLDER.fullmatch(path.partition("/")[0]))


def _without_adapter_name(name: str) -> str:
    name = re.sub(r"\.modules_to_save\.[^.]+", "", _NAMED_LORA.sub(r"\1", name))
    return re.sub(r"(\.lora_(embedding_[AB]|magnitude_vector))\.[^.]+(\.weight)?$", r"\1", name)


def _ties_in_config(contents: Contents, weights: dict[str, Any]) -> dict[str, str]:
    config, head = contents.config(CONFIG), weights.get(_HEAD)
    # T5's config always says tied, and tells the truth in this other field.
    is_tied = config.get("tie_word_embeddings") and config.get("scale_decoder_outputs", True)
    if not is_tied or not isinstance(head, torch.Tensor):
        return {}
    alike = [n for n, t in weights.items() if EMBEDDING.search(n) and t.shape == head.shape]
    return {_HEAD: alike[0]} if alike else {}
