"""Matching modules entry by entry, under the names that they have when unwrapped."""

from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ckptd.format import tree
from ckptd.format.names import Key
from ckptd_client.formats.foreign import Foreign
from ckptd_client.loading.report import MisfitError
from ckptd_client.loading.saved import DIFFERS, Label, Rename, Saved
from ckptd_client.loading.spelling import respell
from ckptd_client.loading.targets import Targets
from ckptd_client.loading.values import module_metadata
from ckptd_client.loading.visits import Finish, Visitor, require_container
from ckptd_client.state.adapter import Adapter, is_peft, objection
from ckptd_client.state.modules import Entry, loads_plainly, survey, unwrapped
from ckptd_client.state.notes import ADAPTER_CONFIG, NOTES, parse_config, parse_notes, path_for
from ckptd_client.state.optimizers import Owner
from ckptd_client.state.tensors import TENSORS


class ModuleMatcher:
    def __init__(
        self,
        targets: Targets,
        visitor: Visitor,
        owners: dict[int, Owner],
        rename: Rename,
        is_same_world: bool,
    ) -> None:
        """Each parameter that is met is added to `owners`, by its id."""
        self._targets = targets
        self._visitor = visitor
        self._owners = owners
        self._rename = rename
        self._is_same_world = is_same_world
        self._is_foreign = isinstance(targets.reader, Foreign) and not rename

    def match(self, live: Any, modules: list[nn.Module], saved: Saved, key: Key) -> Finish:
        require_container(saved)
        labels: set[Label] = set()
        loads = []
        visit, match_entry = self._visitor.visit, self._entry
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
                    self._owners.setdefault(id(value), Owner(key, entry))
                if finish := visit(match_entry, value, child, path, entry):
                    finishes[raw] = finish
            labels.update(entry.name for entry in found.entries)
            if finishes or not loads_plainly(module):
                _restore_versions(state, found.prefixes, saved if not self._rename else None)
                loads.append((module, state, finishes))
        self._visitor.report_unwanted(saved, key, labels)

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
