"""Seeing a save through to its end, one poll at a time.

Only a leader looks at the votes, so the work of a commit grows with its ranks and not with ranks
times nodes. The others look for the outcome, and for signs that somebody leads.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from ckptd.catalog.commit import Abort, Commit, Outcome, SaveFolder
from ckptd.catalog.publish import clear_up, is_unpublished, locate, publish
from ckptd.errors import CheckpointError, encodable
from ckptd.format.retention import Policy
from ckptd.format.tally import Tally

# Seconds without progress after which a save fails.
DEFAULT_TIMEOUT = 600.0
# How long the first follower waits for a sign of the leader.
TAKEOVER_SECONDS = 2.0
_SIGN_SECONDS = 0.5
# The leader gives a sign between batches of this many votes.
_BATCH = 512


class Published(NamedTuple):
    folder: str
    metrics: dict[str, float]
    warnings: list[str]


Ending = Published | Abort


class _Changes:
    """How long something that is looked at now and then has stayed the same."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._seen: object = None
        self._since = clock()

    @property
    def quiet_seconds(self) -> float:
        return self._clock() - self._since

    def see(self, found: object) -> None:
        if found != self._seen:
            self._seen = found
            self.restart()

    def restart(self) -> None:
        self._since = self._clock()


class Watch:
    """The leader counts votes, concludes and publishes. Any other watcher does if it stalls."""

    def __init__(
        self,
        save: SaveFolder,
        world_size: int | None,
        policy: Policy,
        *,
        leads: bool = False,
        rank: int = 1,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.save = save
        self.leads = leads
        self._world_size = world_size
        self._policy = policy
        # Low ranks take over first, so that a thousand nodes do not all count at once.
        self._patience = TAKEOVER_SECONDS * max(math.log(max(rank, 1), 8), 1)
        self._tally = Tally(save.id, save.memo)
        self._counted: set[int] = set()
        self._voters: int | None = None
        self._progress, self._leader, self._sign = (_Changes(clock) for _ in range(3))
        self._has_looked = False

    @property
    def quiet_seconds(self) -> float:
        """For how long no rank, on any node, has been seen to make progress."""
        return self._progress.quiet_seconds

    def poll(self) -> Ending | None:
        outcome = self.save.outcome()
        if not (self.leads or isinstance(outcome, Abort)):
            self._follow(outcome)
        if self.leads and outcome is None:
            outcome = self._count()
        if not isinstance(outcome, Commit):
            return outcome
        self._progress.see(outcome)
        if is_unpublished(self.save):
            if not self.leads:
                return None
            publish(self.save)
        # Whoever renamed the folder may not have synced that yet.
        self.save.storage.sync("")
        entry = locate(self.save, outcome.name)
        published = Published(outcome.name, {}, [])
        if entry and entry.summary:
            metrics = entry.checkpoint().metrics
            published = Published(entry.path.name, metrics, [*entry.summary.warnings])
        try:
            if self.leads:
                clear_up(self.save, outcome.name, self._policy)
        except (OSError, CheckpointError) as error:  # The save itself is safe.
            published.warnings.append(f"Old checkpoints were not removed: {encodable(error)}.")
        return published

    def absentees(self) -> str:
        absent = sorted(set(range(self._world_size or 0)) - self.save.voters())
        ranks = ", ".join(map(str, absent[:16])) + (", ..." if len(absent) > 16 else "")
        return f"rank {ranks}" if absent else "its ranks"

    def give_up(self, timeout: float) -> Outcome:
        return self.save.abort(
            f"nothing happened for {timeout:g} s while it waited for {self.absentees()}. Check "
            "that every rank calls save_async and that every node's daemon and storage respond, "
            "or raise Client(timeout=)"
        )

    def _follow(self, outcome: Outcome | None) -> None:
        if not self._has_looked or self._sign.quiet_seconds >= _SIGN_SECONDS:
            self._has_looked = True
            self._sign.restart()
            self._leader.see((outcome, self.save.leader_sign()))
            if outcome is None:
                self._progress.see(self.save.last_beat())
            self.leads = self._leader.quiet_seconds >= self._patience

    def _count(self) -> Outcome | None:
        voters = self.save.voters()
        if self._voters not in (None, len(voters)):
            self._progress.restart()
        self._voters = len(voters)
        if len(voters) != self._world_size:
            self._progress.see(self.save.last_beat())
        uncounted = sorted(voters - self._counted)
        try:
            for start in range(0, len(uncounted) + 1, _BATCH):
                self._give_sign()
                self._add(uncounted[start : start + _BATCH])
            manifest = self._tally.manifest() if self._tally.complete else None
        except CheckpointError as error:
            self._tally, self._counted = Tally(self.save.id), set()  # In case the abort fails.
            return self.save.abort(str(error))
        try:
            self._give_sign()
            return self.save.commit(manifest) if manifest else None
        except OSError as error:
            return self.save.abort(f"its manifest could not be written: {error}")

    def _add(self, ranks: list[int]) -> None:
        storage, listings = self.save.storage, self._tally.listings
        votes = dict(zip(ranks, storage.map(self.save.read_ballot, ranks), strict=True))
        new = {
            v[0].listing: rank for rank, v in votes.items() if v and v[0].listing not in listings
        }
        for whole in filter(None, storage.map(self.save.read_vote, list(new.values()))):
            listings[whole[0].listing] = whole[1]
        for rank, vote in votes.items():
            if vote and vote[0].listing in listings:
                self._tally.add(*vote)
                self._counted.add(rank)

    def _give_sign(self) -> None:
        if self._sign.quiet_seconds >= _SIGN_SECONDS:
            self._sign.restart()
            self.save.show_leadership()
