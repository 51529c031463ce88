"""The walk over the live state that finds what each part of it will be loaded from."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ckptd.errors import CheckpointError
from ckptd.format import tree
from ckptd.format.names import Key, dotted
from ckptd_client.formats.foreign import Foreign
from ckptd_client.loading.optimizers import OptimizerMatcher
from ckptd_client.loading.report import MisfitError
from ckptd_client.loading.saved import DIFFERS, Label, Rename, Saved
from ckptd_client.loading.spelling import respell
from ckptd_client.loading.targets import Targets
from ckptd_client.loading.values import module_metadata, refill
from ckptd_client.state.adapter import Adapter, is_peft, objection
from ckptd_client.state.companions import is_processor
from ckptd_client.state.declarations import PerRank, Replicated, Sharded, undeclared
from ckptd_client.state.flatten import label_of
from ckptd_client.state.modules import Entry, as_modules, loads_plainly, survey, unwrapped
from ckptd_client.state.notes import ADAPTER_CONFIG, NOTES, parse_config, parse_notes, path_for
from ckptd_client.state.objects import Accessors, accessors, holds_object, is_stateful_loader
from ckptd_client.state.optimizers import Owner, as_optimizers, is_standard
from ckptd_client.state.rng import RNG
from ckptd_client.state.tensors import TENSORS

# Runs once the tensors are read, and returns what is to stand in the live value's place.
Finish = Callable[[], Any]


class Matcher:
    def __init__(self, targets: Targets, rename: Rename, is_same_world: bool) -> None:
        self._targets = targets
        self._rename = rename
        self._is_same_world = is_same_world
        self._optimizers = OptimizerMatcher(targets, rename)
        # Optimizers are matched after the modules they name, and objects after both.
        self._later: tuple[list[Finish], list[Finish]] = ([], [])
        # Generators are restored after everything that might draw from them as it loads.
        self._last: list[Finish] = []
        self._refilled: dict[int, object] = {}
        self._absent: list[tuple[Key, Any]] = []
        self._is_foreign = isinstance(targets.reader, Foreign) and not rename

    def match_state(self, state: MutableMapping[str, Any], saved: Saved) -> Finish:
        has_bare_tensors = any(isinstance(undeclared(v), TENSORS) for v in state.values())
        finish = self._container(state, saved, (), report_unwanted=has_bare_tensors)
        for key, live in self._absent:
            if not self._targets.is_filled(live):
                self._targets.report("missing", key)
        self._absent.clear()
        for matches in self._later:
            while matches:  # Emptied, so that no cycle keeps replaced tensors alive.
                matches.pop(0)()
        return lambda: [finish(), *(self._last.pop()() for _ in range(len(self._last)))]

    def _match(
        self, live: Any, saved: Saved, key: Key, entry: Entry | None = None
    ) -> Finish | None:
        """Return None if there is nothing to do after the tensors are read."""
        self._targets.wanted.add(key)
        if not saved.exists():
            if not is_processor(undeclared(live)):  # That was saved as files, and stays as it is.
                self._absent.append((key, live))
            return None
        if entry:
            finish = self._targets.attempt(key, self._entry, live, saved, key, entry)
        else:
            finish = self._targets.attempt(key, self._dispatch, live, saved, key)
        return finish and partial(_finish_or_blame, finish, key)

    def _dispatch(self, live: Any, saved: Saved, key: Key) -> Finish | None:
        if isinstance(live, TENSORS):
            self._targets.fill(live, self._targets.stored(saved.pick()), key)
            return None
        if isinstance(live, PerRank | Replicated):
            finish = self._dispatch(live.value, saved, key)
            return finish and partial(_finish_declared, live, finish)
        if modules := as_modules(live):
            return self._modules(live, modules, saved, key)
        parts = as_optimizers(live)
        if parts and all(is_standard(part.state_dict()) for part in parts):
            return self._postpone(0, live, key, partial(self._optimizers.match, parts, saved, key))
        if isinstance(live, RNG) and not self._is_same_world:
            note = "is left as it is, since it was saved by another number of ranks"
            self._targets.report("note", key, note)
            return None
        if state := accessors(live):
            return self._postpone(1, live, key, partial(self._object, live, state, saved, key))
        if holds_object(live, torch.Tensor | Sharded | PerRank | Replicated) or _is_keyed_by_rank(
            live, saved
        ):
            _require_container(saved)
            return self._container(live, saved, key)
        value = self._targets.rebuild(saved.pick(), live)
        return lambda: refill(live, value(), self._refilled)

    def _postpone(self, turn: int, live: Any, key: Key, match: Callable[[], Finish]) -> Finish:
        found: list[Finish | None] = []
        self._later[turn].append(lambda: found.append(self._targets.attempt(key, match)))

        def finish() -> Any:
            if found[0]:
                found[0]()
            return live

        return finish

    def _object(self, live: Any, state: Accessors, saved: Saved, key: Key) -> Finish:
        scheduled = as_optimizers(getattr(live, "optimizer", None))
        if any(id(part.outermost) in self._optimizers.regrouped for part in scheduled):
            raise MisfitError("it keeps rates by group, and its optimizer's groups have changed")
        # Asking a fresh loader for its state would start its workers.
        template = None if is_stateful_loader(live) else state.get()
        value = self._targets.rebuild(saved.pick(), template)
        self._targets.compare_class(saved, tree.OBJECT, live, key)
        if isinstance(live, RNG):
            return lambda: self._last.append(lambda: state.set(value()))
        return lambda: state.set(value())

    def _container(self, live: Any, saved: Saved, key: Key, report_unwanted: bool = True) -> Finish:
        names = list(live) if isinstance(live, Mapping) else list(range(len(live)))
        labels = [label_of(name, key) for name in names]
        if self._is_foreign and key:
            saved = respell(saved, key[-1], labels)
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
        has_own_namespace = cache(partial(self._has_own_namespace, saved))
        for module in modules:
            if self._is_foreign and isinstance(module, Adapter):
                module = module.widened(saved.all_labels())
            state, found = survey(module)
            if len(modules) == 1 and self._may_be_spelled_otherwise(saved):
                saved = respell(saved, key[-1], [entry.name for entry in found.entries], module)
            if is_peft(unwrapped(module)):
                self._check_base(module, key)
            finishes = {}
            for (raw, value), entry in zip(state.items(), found.entries, strict=True):
                child, path = saved.child(entry.name), (*key, entry.name)
                if child.own is None and has_own_namespace():
                    self._targets.report("missing", path)
                    continue
                if entry.is_parameter:
                    self._optimizers.owners.setdefault(id(value), Owner(key, entry))
                if finish := self._match(value, child, path, entry):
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
        if entry.takes_any_shape or not isinstance(live, TENSORS):
            return self._targets.rebuild(saved.pick())
        if isinstance(live, torch.Tensor) and nn.parameter.is_lazy(live):
            return self._targets.rebuild(saved.pick(), live)
        version = saved.pick()
        stored = self._targets.stored(version, any_rank=entry.is_buffer)
        if stored.per_rank and version.own_rank is None:
            if self._is_same_world:
                raise MisfitError(DIFFERS)
            note = "differed between the ranks that saved it, and takes the first rank's values"
            self._targets.report("note", key, note)
        self._targets.fill(live, stored, key)
        return None

    def _may_be_spelled_otherwise(self, saved: Saved) -> bool:
        was_module = (
            tree.wrapper(saved.versions()[0].node, tree.MODULE) if saved.versions() else None
        )
        return self._is_foreign or not (self._rename or was_module)

    def _check_base(self, module: nn.Module, key: Key) -> None:
        source = self._targets.reader
        config, notes = (path_for(source, str(key[0]), name) for name in (ADAPTER_CONFIG, NOTES))
        settings = parse_config(source, config) if config else {}
        known = parse_notes(source.file(notes) if notes else None, str(source.path))
        if reason := objection(module, settings, known):
            self._targets.report("mismatched", key, reason)

    def _report_unwanted(self, saved: Saved, key: Key, labels: Collection[Label]) -> None:
        for label in saved.unwanted(labels):
            self._targets.report("unexpected", (*key, label))

    def _has_own_namespace(self, saved: Saved) -> bool:
        """Whether this rank's keys mean other parameters on other ranks, as a stage's may."""
        module = saved.own and tree.wrapper(saved.own.node, tree.MODULE)
        if not (saved.own and module):
            return False
        keys = [(*saved.own.key, name) for name in set(saved.labels()) - set(module[3])]
        tensors = (self._targets.reader.tensor(k) for k in keys if "_extra_state" not in str(k[-1]))
        return any(tensor and tensor.per_rank for tensor in tensors)


def _restore_versions(state: dict[str, Any], prefixes: dict[str, str], saved: Saved | None) -> None:
    """Let each submodule see the version and metadata that it was saved with."""
    for version in reversed(saved.versions()) if saved else ():
        if module := tree.wrapper(version.node, tree.MODULE):
            metadata = module_metadata(module)
            for raw, prefix in prefixes.items():
                if prefix in metadata:
                    vars(state)["_metadata"][raw] = metadata[prefix]


def _is_keyed_by_rank(live: Any, saved: Saved) -> bool:
    """Whether other ranks each saved entries of their own, from which this one can pick."""
    if saved.own or not (isinstance(live, dict) and live and saved.is_container()):
        return False
    return len({frozenset(tree.children(version.node)) for version in saved.others()}) > 1


def _require_container(saved: Saved) -> None:
    if not saved.is_container():
        raise MisfitError("it has entries here, but was saved as a single tensor or value")


def _finish_or_blame(finish: Finish, key: Key) -> Any:
    try:
        return finish()
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{dotted(key)} did not accept what was saved for it: {error!r}. The state is now "
            "partly loaded. Make it as it was when saved, or leave it out."
        ) from error


def _finish_declared(declared: PerRank[Any] | Replicated[Any], finish: Finish) -> Any:
    declared.value = finish()
    return declared
