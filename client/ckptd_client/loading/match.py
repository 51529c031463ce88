"""The walk over the live state that finds what each part of it will be loaded from."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptd.format import tree
from ckptd.format.names import Key
from ckptd_client.loading.optimizers import match_optimizers
from ckptd_client.loading.report import Finding, MisfitError
from ckptd_client.loading.saved import DIFFERS, Label, Rename, Saved
from ckptd_client.loading.targets import Targets
from ckptd_client.loading.values import module_metadata
from ckptd_client.state.declarations import PerRank, Replicated, Sharded
from ckptd_client.state.flatten import label_of
from ckptd_client.state.modules import Entry, as_modules, loads_plainly, survey
from ckptd_client.state.objects import accessors, is_stateful_loader
from ckptd_client.state.optimizers import Owner, as_optimizers, is_standard
from ckptd_client.state.rng import RNG
from ckptd_client.state.tensors import UnsupportedError

# Runs once the tensors are read, and returns what is to stand in the live value's place.
Finish = Callable[[], Any]

_SCALARS = frozenset((type(None), bool, int, float, str, bytes))


class Matcher:
    def __init__(self, targets: Targets, rename: Rename, is_same_world: bool) -> None:
        self.wanted: set[Key] = set()
        self._targets = targets
        self._rename = rename
        self._is_same_world = is_same_world
        self._owners: dict[int, Owner] = {}
        self._later: list[Callable[[], None]] = []
        # Generators are restored after everything that might draw from them as it loads.
        self._last: list[Finish] = []

    def match_state(self, state: MutableMapping[str, Any], saved: Saved) -> Finish:
        has_bare_tensors = any(
            isinstance(_undeclared(v), torch.Tensor | Sharded) for v in state.values()
        )
        finish = self._container(state, saved, (), report_unwanted=has_bare_tensors)
        while self._later:  # Emptied, so that no cycle keeps replaced tensors alive.
            self._later.pop(0)()
        return lambda: [finish(), *(self._last.pop()() for _ in range(len(self._last)))]

    def _match(
        self, live: Any, saved: Saved, key: Key, entry: Entry | None = None
    ) -> Finish | None:
        """Return None if there is nothing to do after the tensors are read."""
        self.wanted.add(key)
        if not saved.exists():
            self._targets.findings.append(Finding.at("missing", key))
            return None
        if entry:
            return self._attempt(key, self._entry, live, saved, key, entry)
        return self._attempt(key, self._dispatch, live, saved, key)

    def _attempt(self, key: Key, match: Callable[..., Finish | None], *args: Any) -> Finish | None:
        try:
            return match(*args)
        except (MisfitError, UnsupportedError) as error:
            self._targets.findings.append(Finding.at("mismatched", key, str(error)))
            return None

    def _dispatch(self, live: Any, saved: Saved, key: Key) -> Finish | None:
        if isinstance(live, torch.Tensor | Sharded):
            self._targets.fill(live, self._targets.stored(saved.pick()), key)
            return None
        if isinstance(live, PerRank | Replicated):
            finish = self._dispatch(live.value, saved, key)
            return finish and partial(_refill, live, finish)
        if modules := as_modules(live):
            return self._modules(live, modules, saved, key)
        parts = as_optimizers(live)
        if parts and all(is_standard(part.state_dict()) for part in parts):
            match = partial(match_optimizers, parts, saved, key, self._owners, self._targets)
            return self._postpone(live, key, partial(match, self._rename, self.wanted))
        if isinstance(live, RNG) and not self._is_same_world:
            note = "is left as it is, since it was saved by another number of ranks"
            self._targets.findings.append(Finding.at("note", key, note))
            return None
        if state := accessors(live):

            def match_object() -> Finish:
                # Asking a fresh loader for its state would start its workers.
                template = None if is_stateful_loader(live) else state.get()
                value = self._targets.rebuild(saved.pick(), template)
                if isinstance(live, RNG):
                    return lambda: self._last.append(lambda: state.set(value()))
                return lambda: state.set(value())

            return self._postpone(live, key, match_object)
        if _holds_live(live):
            _require_container(saved)
            return self._container(live, saved, key)
        value = self._targets.rebuild(saved.pick())
        return lambda: _replace(live, value())

    def _postpone(self, live: Any, key: Key, match: Callable[[], Finish | None]) -> Finish:
        """Match this after all modules, whose parameters it may name or alias."""
        found: list[Finish | None] = []
        self._later.append(lambda: found.append(self._attempt(key, match)))

        def finish() -> Any:
            if found[0]:
                found[0]()
            return live

        return finish

    def _container(self, live: Any, saved: Saved, key: Key, report_unwanted: bool = True) -> Finish:
        names = list(live) if isinstance(live, Mapping) else list(range(len(live)))
        labels = [label_of(name, key) for name in names]
        finishes = [
            (name, finish)
            for name, label in zip(names, labels, strict=True)
            if (finish := self._match(live[name], saved.child(label), (*key, label)))
        ]
        if report_unwanted:
            self._report_unwanted(saved, key, set(labels))

        def finish_all() -> Any:
            container = list(live) if isinstance(live, tuple) else live
            for name, finish in finishes:
                if (value := finish()) is not container[name]:
                    container[name] = value
            return tuple(container) if isinstance(live, tuple) else live

        return finish_all

    def _modules(self, live: Any, modules: list[nn.Module], saved: Saved, key: Key) -> Finish:
        _require_container(saved)
        labels: set[Label] = set()
        loads = []
        for module in modules:
            state, found = survey(module)
            finishes = {}
            for (raw, value), entry in zip(state.items(), found.entries, strict=True):
                if entry.is_parameter:
                    self._owners.setdefault(id(value), Owner(key, entry))
                path = (*key, entry.name)
                if finish := self._match(value, saved.child(entry.name), path, entry):
                    finishes[raw] = finish
            labels.update(entry.name for entry in found.entries)
            if finishes or not loads_plainly(module):
                _restore_versions(state, found.prefixes, saved if not self._rename else None)
                loads.append((module, state, finishes))
        self._report_unwanted(saved, key, labels)

        def finish_all() -> Any:
            for module, state, finishes in loads:
                state.update({raw: finish() for raw, finish in finishes.items()})
                module.load_state_dict(state)
            return live

        return finish_all

    def _entry(self, live: Any, saved: Saved, key: Key, entry: Entry) -> Finish | None:
        if entry.takes_any_shape or not isinstance(live, torch.Tensor | Sharded):
            return self._targets.rebuild(saved.pick())
        if isinstance(live, torch.Tensor) and nn.parameter.is_lazy(live):
            return self._targets.rebuild(saved.pick(), live)
        version = saved.pick()
        stored = self._targets.stored(version, any_rank=entry.is_buffer)
        if stored.per_rank and version.own_rank is None:
            if self._is_same_world:
                raise MisfitError(DIFFERS)
            note = "differed between the ranks that saved it, and takes the first rank's values"
            self._targets.findings.append(Finding.at("note", key, note))
        self._targets.fill(live, stored, key)
        return None

    def _report_unwanted(self, saved: Saved, key: Key, labels: Collection[Label]) -> None:
        unwanted = saved.unwanted(labels)
        self._targets.findings += [Finding.at("unexpected", (*key, label)) for label in unwanted]


def _restore_versions(state: dict[str, Any], prefixes: dict[str, str], saved: Saved | None) -> None:
    """Let each submodule see the version and metadata that it was saved with."""
    for version in reversed(saved.versions()) if saved else ():
        if module := tree.wrapper(version.node, tree.MODULE):
            metadata = module_metadata(module)
            for raw, prefix in prefixes.items():
                if prefix in metadata:
                    vars(state)["_metadata"][raw] = metadata[prefix]


def _require_container(saved: Saved) -> None:
    if not saved.is_container():
        raise MisfitError("it has entries here, but was saved as a single tensor or value")


def _undeclared(value: Any) -> Any:
    return _undeclared(value.value) if isinstance(value, PerRank | Replicated) else value


def _holds_live(value: Any) -> bool:
    """Whether it is, or holds, something that is loaded in place and not replaced."""
    if type(value) in _SCALARS:
        return False
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_live, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor | Sharded | PerRank | Replicated) or bool(
        accessors(value)
    )


def _replace(live: Any, value: Any) -> Any:
    """The caller may hold the container itself, so it is refilled wherever it can be."""
    if type(live) is not type(value):
        return value
    if isinstance(live, list):
        live[:] = value
    elif isinstance(live, dict):
        value = {name: _replace(live.get(name), each) for name, each in value.items()}
        live.clear()
        for name, each in value.items():
            live[name] = each
    else:
        return value
    return live


def _refill(declared: PerRank[Any] | Replicated[Any], finish: Finish) -> Any:
    declared.value = finish()
    return declared
