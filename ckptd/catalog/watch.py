"""Seeing a save through to its end, one poll at a time."""

import time
from collections.abc import Callable
from typing import NamedTuple

from ckptd.catalog.commit import Abort, Commit, Outcome, SaveFolder
from ckptd.catalog.publish import clear_up, is_unpublished, locate, publish
from ckptd.errors import CheckpointError, encodable
from ckptd.format.retention import Policy
from ckptd.format.tally import Tally

# How long the others leave to the leader a step that it could take.
TAKEOVER_SECONDS = 2.0


class Published(NamedTuple):
    folder: str
    metrics: dict[str, float]
    warnings: list[str]


Ending = Published | Abort


class Watch:
    """The leader counts votes, concludes and publishes. Any other watcher does if it stalls."""

    def __init__(
        self,
        save: SaveFolder,
        world_size: int | None,
        policy: Policy,
        *,
        leads: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.save = save
        self.leads = leads
        self._world_size = world_size
        self._policy = policy
        self._clock = clock
        self._tally = Tally(save.id)
        self._counted: set[int] = set()
        self._voters: set[int] = set()
        self._seen: object = None
        self._changed = clock()

    @property
    def quiet_seconds(self) -> float:
        """For how long no rank, on any node, has been seen to make progress."""
        return self._clock() - self._changed

    def poll(self) -> Ending | None:
        outcome = self.save.outcome() or self._look_at_votes()
        if not isinstance(outcome, Commit):
            return outcome
        self._note(outcome)
        if is_unpublished(self.save):
            if not self._may_act():
                return None
            publish(self.save)
        # Whoever renamed the folder may not have synced that yet.
        self.save.storage.sync("")
        entry = locate(self.save, outcome.name)
        published = Published(outcome.name, {}, [])
        if entry and entry.summary:
            metrics = entry.checkpoint().metrics
            published = Published(entry.path.name, metrics, entry.summary.warnings)
        try:
            if self._may_act():
                clear_up(self.save, outcome.name, self._policy)
        except (OSError, CheckpointError) as error:  # The save itself is safe.
            published.warnings.append(f"Old checkpoints were not removed: {encodable(error)}.")
        return published

    @property
    def absentees(self) -> str:
        absent = sorted(set(range(self._world_size or 0)) - self._voters)
        ranks = ", ".join(map(str, absent[:16])) + (", ..." if len(absent) > 16 else "")
        return f"rank {ranks}" if absent else "its ranks"

    def give_up(self, timeout: float) -> Outcome:
        return self.save.abort(
            f"nothing happened for {timeout:g} s while it waited for {self.absentees}. Check that "
            "every rank calls save_async and that every node's daemon and storage respond, or "
            "raise Client(timeout=)"
        )

    def _look_at_votes(self) -> Outcome | None:
        self._voters = self.save.voters()
        all_in = len(self._voters) == self._world_size
        self._note((len(self._voters), None if all_in else self.save.last_beat()))
        if not (self.leads or (all_in and self._may_act())):
            return None
        try:
            for rank in sorted(self._voters - self._counted):
                if vote := self.save.read_vote(rank):
                    self._tally.add(*vote)
                    self._counted.add(rank)
            manifest = self._tally.manifest() if self._tally.complete else None
        except CheckpointError as error:
            self._tally, self._counted = Tally(self.save.id), set()  # In case the abort fails.
            return self.save.abort(str(error))
        try:
            return self.save.commit(manifest) if manifest else None
        except OSError as error:
            return self.save.abort(f"its manifest could not be written: {error}")

    def _may_act(self) -> bool:
        return self.leads or self.quiet_seconds >= TAKEOVER_SECONDS

    def _note(self, seen: object) -> None:
        if seen != self._seen:
            self._seen, self._changed = seen, self._clock()
