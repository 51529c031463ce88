"""A module's entries, named as in the model without its wrappers."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckptd.format.names import Key
from ckptd_client.ranks import members_of
from ckptd_client.state.tensors import UnsupportedError

_WRAPPER_ATTRIBUTES = frozenset(("_orig_mod", "_checkpoint_wrapped_module", "_adapted"))
_STATE_METHODS = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict")
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    is_parameter: bool
    is_buffer: bool
    # Its module accepts it in whatever shape it was saved.
    takes_any_shape: bool
    # The world ranks that DDP keeps it equal on.
    replicas: tuple[int, ...]


@dataclass(frozen=True)
class Survey:
    """What is slow to find out about a module, and holds for as long as its keys do."""

    keys: list[str]
    entries: list[Entry]
    buffers: list[str]
    # From the prefixes of its state dict's _metadata to their unwrapped forms.
    prefixes: dict[str, str]
    takes_keep_vars: bool
    # The positions of the parameters that their modules rewrite without an optimizer.
    self_updating: list[int]


class Surveyed(NamedTuple):
    """A module, as a walk over the state found it."""

    key: Key
    survey: Survey
    values: list[Any]


_surveys: WeakKeyDictionary[nn.Module, Survey] = WeakKeyDictionary()


def as_modules(value: object) -> list[nn.Module]:
    """One module, or a list of them that share a namespace. Anything else gives none."""
    if isinstance(value, nn.Module):
        return [value]
    if isinstance(value, list | tuple) and all(isinstance(each, nn.Module) for each in value):
        return list(value)
    return []


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside DDP, torch.compile and the like."""
    for name, inner in module._modules.items():
        if inner is not None and (
            name in _WRAPPER_ATTRIBUTES or isinstance(module, _DATA_PARALLEL)
        ):
            return unwrapped(inner)
    return module


def survey(module: nn.Module) -> tuple[dict[str, Any], Survey]:
    """The module's state dict, holding the live parameters themselves, and a survey of it."""
    known = _surveys.get(module)
    keep_vars = known.takes_keep_vars if known else _inspect(module)
    state = module.state_dict(keep_vars=True) if keep_vars else module.state_dict()
    if known is None or known.keys != list(state):
        known = _surveys[module] = _survey(module, state, keep_vars)
    return state, known


def loads_plainly(module: nn.Module) -> bool:
    """Whether load_state_dict would do no more than copy each tensor onto itself.

    Its time grows with the square of a module's width, so it is worth skipping.
    """
    modules = list(module.modules())
    return not any(
        each._state_dict_hooks
        or each._load_state_dict_pre_hooks
        or each._load_state_dict_post_hooks
        for each in modules
    ) and all(
        getattr(kind, method) is getattr(nn.Module, method)
        for kind in set(map(type, modules))
        for method in _STATE_METHODS
    )


def _inspect(module: nn.Module) -> bool:
    """Refuse FSDP1, whose state_dict() runs collectives. Return whether keep_vars is accepted."""
    kinds = {type(each) for each in module.modules()}
    if any(base.__name__ == "FullyShardedDataParallel" for k in kinds for base in k.__mro__):
        raise UnsupportedError("FSDP1 keeps flat shards. Use fully_shard (FSDP2)")
    parameters = inspect.signature(module.state_dict).parameters.values()
    return any(p.name == "keep_vars" or p.kind is p.VAR_KEYWORD for p in parameters)


def _survey(module: nn.Module, state: dict[str, Any], keep_vars: bool) -> Survey:
    replicas: dict[int, tuple[int, ...]] = {}
    self_updating: set[int] = set()
    resizable: set[int] = set()
    data_parallel = set()
    for prefix, each in module.named_modules(remove_duplicate=False):
        if isinstance(each, _DATA_PARALLEL):
            data_parallel.add(_atoms(prefix))
        if isinstance(each, nn.parallel.DistributedDataParallel):
            members = members_of(each.process_group)
            for name, parameter in each.module.named_parameters():
                if name not in each.parameters_to_ignore:
                    replicas[id(parameter)] = members
        # These rewrite their parameters without an optimizer.
        if isinstance(each, AveragedModel) or getattr(each, "max_norm", None) is not None:
            self_updating.update(map(id, each.parameters()))
        if type(each).__module__.startswith("torch.ao."):  # Observers size theirs on first use.
            resizable.update(map(id, each.buffers(recurse=False)))

    def plain(key: str) -> str:
        atoms = _atoms(key)
        kept = (a for n, a in enumerate(atoms) if a != "module" or atoms[:n] not in data_parallel)
        return ".".join(kept)

    buffers = set(map(id, module.buffers()))
    entries = [
        Entry(
            name=plain(key),
            is_parameter=isinstance(value, nn.Parameter),
            is_buffer=id(value) in buffers,
            takes_any_shape=id(value) in resizable or key.rpartition(".")[2] == "_extra_state",
            replicas=replicas.get(id(value), ()),
        )
        for key, value in state.items()
    ]
    prefixes = {prefix: plain(prefix) for prefix in getattr(state, "_metadata", ())}
    positions = [n for n, value in enumerate(state.values()) if id(value) in self_updating]
    names = [entry.name for entry in entries if entry.is_buffer]
    return Survey(list(state), entries, names, prefixes, keep_vars, positions)


def _atoms(key: str) -> tuple[str, ...]:
    return tuple(atom for atom in key.split(".") if key and atom not in _WRAPPER_ATTRIBUTES)
