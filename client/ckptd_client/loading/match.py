"""The walk over the live state that finds what each part of it will be loaded from."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch

from ckptd.format import tree
from ckptd.format.names import Key
from ckptd_client.formats.foreign import Foreign
from ckptd_client.loading.modules import ModuleMatcher
from ckptd_client.loading.optimizers import OptimizerMatcher
from ckptd_client.loading.report import MisfitError
from ckptd_client.loading.saved import Rename, Saved
from ckptd_client.loading.spelling import respell
from ckptd_client.loading.targets import Targets
from ckptd_client.loading.values import refill
from ckptd_client.loading.visits import Finish, Visitor, require_container
from ckptd_client.state.declarations import PerRank, Replicated, Sharded, undeclared
from ckptd_client.state.flatten import label_of
from ckptd_client.state.modules import as_modules
from ckptd_client.state.objects import Accessors, accessors, holds_object, is_stateful_loader
from ckptd_client.state.optimizers import as_optimizers, is_standard
from ckptd_client.state.rng import RNG
from ckptd_client.state.tensors import TENSORS


class Matcher:
    def __init__(self, targets: Targets, rename: Rename, is_same_world: bool) -> None:
        self._targets = targets
        self._is_same_world = is_same_world
        self._visitor = Visitor(targets)
        self._optimizers = OptimizerMatcher(targets, rename)
        owners = self._optimizers.owners
        self._modules = ModuleMatcher(targets, self._visitor, owners, rename, is_same_world)
        # Optimizers are matched after the modules they name, and objects after both.
        self._later: tuple[list[Finish], list[Finish]] = ([], [])
        # Generators are restored after everything that might draw from them as it loads.
        self._last: list[Finish] = []
        self._refilled: dict[int, object] = {}
        self._is_foreign = isinstance(targets.reader, Foreign) and not rename

    def match_state(self, state: MutableMapping[str, Any], saved: Saved) -> Finish:
        has_bare_tensors = any(isinstance(undeclared(v), TENSORS) for v in state.values())
        finish = self._container(state, saved, (), report_unwanted=has_bare_tensors)
        self._visitor.report_absent()
        for matches in self._later:
            while matches:  # Emptied, so that no cycle keeps replaced tensors alive.
                matches.pop(0)()
        return lambda: [finish(), *(self._last.pop()() for _ in range(len(self._last)))]

    def _dispatch(self, live: Any, saved: Saved, key: Key) -> Finish | None:
        if isinstance(live, TENSORS):
            self._targets.fill(live, self._targets.stored(saved.pick()), key)
            return None
        if isinstance(live, PerRank | Replicated):
            finish = self._dispatch(live.value, saved, key)
            return finish and partial(_finish_declared, live, finish)
        if modules := as_modules(live):
            return self._modules.match(live, modules, saved, key)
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
            require_container(saved)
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
        visit, match = self._visitor.visit, self._dispatch
        finishes = [
            (name, finish)
            for name, label in zip(names, labels, strict=True)
            if (finish := visit(match, live[name], saved.child(label), (*key, label)))
        ]
        if report_unwanted:
            self._visitor.report_unwanted(saved, key, set(labels))

        def finish_all() -> Any:
            container = list(live) if isinstance(live, tuple) else live
            for name, finish in finishes:
                if (value := finish()) is not container[name]:
                    container[name] = value
            return tuple(container) if isinstance(live, tuple) else live

        return finish_all


def _is_keyed_by_rank(live: Any, saved: Saved) -> bool:
    """Whether other ranks each saved entries of their own, from which this one can pick."""
    if saved.own or not (isinstance(live, dict) and live and saved.is_container()):
        return False
    return len({frozenset(tree.children(version.node)) for version in saved.others()}) > 1


def _finish_declared(declared: PerRank[Any] | Replicated[Any], finish: Finish) -> Any:
    declared.value = finish()
    return declared
