"""For integrations that are plain functions: their options, and a saver for each process group."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from ckptd_client.integrations.destinations import Destinations, check_options
from ckptd_client.ranks import Group

D = TypeVar("D", bound=Destinations)


class ByGroup(Generic[D]):
    def __init__(self, make: Callable[[Mapping[str, Any]], D]) -> None:
        self._make = make
        self._options: Mapping[str, Any] = {}
        self._made: dict[Group, D] = {}

    def __contains__(self, group: Group) -> bool:
        return group in self._made

    def __getitem__(self, group: Group) -> D:
        """None stands for this process alone."""
        if group not in self._made:
            ranks = {"group": group, "distributed": group is not None}
            self._made[group] = self._make({**self._options, **ranks})
        return self._made[group]

    def configure(self, **options: Any) -> None:
        """Wait for every save, and give later ones these options of `Client`, such as `overlap`."""
        if chosen := options.keys() & {"group", "distributed"}:
            raise ValueError(f"Each save says which ranks take part. Leave out {min(chosen)!r}.")
        check_options(options)
        self.close()
        self._options = options

    def close(self) -> None:
        """Wait for every save, and free the buffers, which are otherwise kept until exit."""
        while self._made:
            self._made.popitem()[1].close()
