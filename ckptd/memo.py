"""Keeping what one save worked out, for the next. A state's structure seldom changes."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
# Two, for those who save weights and optimizer in turn.
_ROUNDS_KEPT = 2


class Memo:
    """Holds one result for each name. Nobody may change a result, or a basis, afterwards."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[object, Any]] = {}
        self._recent: deque[set[Hashable]] = deque([set()], maxlen=_ROUNDS_KEPT)

    def get(self, name: Hashable, basis: object, work_out: Callable[[], T]) -> T:
        """`basis` is all that the result depends on. It is compared by equality."""
        self._recent[-1].add(name)
        known = self._known.get(name)
        if known is None or known[0] != basis:
            known = self._known[name] = basis, work_out()
        result: T = known[1]
        return result

    def end_round(self) -> None:
        """Forget what has not been asked for lately."""
        self._known = {
            name: self._known[name] for name in self._known.keys() & set().union(*self._recent)
        }
        self._recent.append(set())
