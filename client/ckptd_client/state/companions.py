"""The files that let a checkpoint become a Hugging Face folder without the network or any code:
a model's configs, and the tokenizers and processors of the state. Each is made once, and again
only if it changes.
"""

import copy
import json
import logging
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from weakref import finalize

import msgspec

from ckptd.format.names import item_folder
from ckptd_client.state import adapter
from ckptd_client.state.codecs import dtype_name
from ckptd_client.state.declarations import undeclared
from ckptd_client.state.modules import as_modules, unwrapped
from ckptd_client.state.notes import ADAPTER_CONFIG, CONFIG, NOTES, Notes, to_json
from ckptd_client.state.tensors import PLAIN

Files = dict[str, bytes]

_log = logging.getLogger("ckptd")
_EXTRACTORS = {"ImageProcessingMixin", "FeatureExtractionMixin", "BaseVideoProcessor"}
_PROCESSORS = {"PreTrainedTokenizerBase", "ProcessorMixin", *_EXTRACTORS}
_PARTS = ("image_processor", "feature_extractor", "video_processor")
# By the id of their owner, with what they were made from.
_made: dict[int, tuple[object, Files]] = {}


def is_processor(value: Any) -> bool:
    return bool(_PROCESSORS & _lineage(value.__class__))


def companions(state: Mapping[str, Any]) -> Files:
    return {
        f"{item_folder(item)}/{name}": data
        for item, value in state.items()
        if type(value) not in PLAIN
        for name, data in files_for(undeclared(value)).items()
    }


def files_for(value: Any) -> Files:
    if is_processor(value):
        return _remembered(value, _processor_traits(value), _processor_files)
    for model in map(unwrapped, as_modules(value)):
        if adapter.is_peft(model):
            return _remembered(model, adapter.describe(model), _adapter_files)
        if is_pretrained(model):
            traits = model.config, getattr(model, "generation_config", None), model.dtype
            return _remembered(model, traits, _model_files)
    return {}


def is_pretrained(model: Any) -> bool:
    return "PreTrainedModel" in _lineage(model.__class__)


def published_names(model: Any) -> dict[str, str]:
    """The keys that save_pretrained renames. None, if it also rearranges tensors."""

    def revert(state: dict[str, Any]) -> Any:
        from transformers.core_model_loading import revert_weight_conversion  # From version 5.

        return revert_weight_conversion(model, state)

    found = adapter.renaming(adapter.state_of(model), revert)
    return {name: published for name, published in (found or {}).items() if name != published}


@cache
def _lineage(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def _remembered(owner: Any, traits: object, make: Callable[[Any], Files]) -> Files:
    if id(owner) not in _made:
        finalize(owner, _made.pop, id(owner))
    elif _made[id(owner)][0] == traits:
        return _made[id(owner)][1]
    try:
        files = make(owner)
    except Exception as error:  # No reason to lose a checkpoint.
        _log.warning("The files of a %s are not saved: %s", type(owner).__name__, error)
        files = {}
    _made[id(owner)] = copy.deepcopy(traits), files
    return files


def _processor_traits(processor: Any) -> object:
    tokenizer = getattr(processor, "tokenizer", processor)
    names = ("special_tokens_map", "chat_template", "padding_side", "model_max_length")
    added = len(getattr(tokenizer, "added_tokens_decoder", ()))
    template = getattr(processor, "chat_template", None)
    parts = [getattr(processor, name, processor) for name in _PARTS]
    settings = [part.to_json_string() for part in parts if _EXTRACTORS & _lineage(part.__class__)]
    return added, template, settings, [getattr(tokenizer, name, None) for name in names]


def _processor_files(processor: Any) -> Files:
    return _written_by(processor.save_pretrained)


def _model_files(model: Any) -> Files:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    files = {}
    if getattr(model, "_auto_class", None):  # Its code came with it, and must go with it.
        from transformers.dynamic_module_utils import custom_object_save

        files = _written_by(lambda folder: custom_object_save(model, folder, config))
    files[CONFIG] = to_json(
        {**json.loads(config.to_json_string()), "dtype": dtype_name(model.dtype)}
    )
    if generation := getattr(model, "generation_config", None):
        settings = json.loads(generation.to_json_string())
        settings.pop("compile_config", None)
        files["generation_config.json"] = to_json(settings)
    notes = Notes(getattr(model, "all_tied_weights_keys", {}), published_names(model))
    files[NOTES] = msgspec.json.encode(notes)
    return files


def _adapter_files(model: Any) -> Files:
    description = adapter.describe(model)
    return {
        ADAPTER_CONFIG: to_json(description.config),
        NOTES: msgspec.json.encode(description.notes),
    }


def _written_by(write: Callable[[str], object]) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        paths = sorted(filter(Path.is_file, Path(folder).rglob("*")))
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
