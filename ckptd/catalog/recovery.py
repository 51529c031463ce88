"""Finishing the saves that earlier runs left in flight."""

import time
from contextlib import suppress

from ckptd.catalog.commit import SAVES, Abort, SaveFolder
from ckptd.catalog.pruning import finish_removals
from ckptd.catalog.watch import Watch
from ckptd.format.names import SaveId
from ckptd.format.retention import Policy
from ckptd.storage import Storage

# A daemon that is writing beats every second. After this long, none is.
_QUIET_SECONDS = 3.0
# A beat this old needs no watching, even if the writer's clock is some way behind ours.
_STALE_SECONDS = 120.0


def recover(storage: Storage, timeout: float) -> list[SaveId]:
    """Commit every save that has its votes, or gets them while we watch.

    Return the saves that were begun but never finished. Those past their deadline are aborted and
    removed. The rest are left, for a daemon that is merely slow may still commit them.
    """
    finish_removals(storage)
    ids = sorted(filter(None, map(SaveId.parse, storage.names(SAVES))))
    watches = [Watch(SaveFolder(storage, save_id), None, Policy()) for save_id in ids]
    # A first look, which changes nothing, so that their quiet times run together and not in turn.
    for watch in watches:
        watch.poll()
        watch.leads = True
    return [watch.save.id for watch in watches if not _finish(watch, timeout)]


def sweep(storage: Storage, run: int) -> None:
    """End the saves that other runs left and whose deadline has passed since this one resumed."""
    for save_id in filter(None, map(SaveId.parse, storage.names(SAVES))):
        beat = SaveFolder(storage, save_id).last_beat() if save_id.run != run else None
        if beat and time.time() - beat.time > beat.timeout + _STALE_SECONDS:
            _finish(Watch(SaveFolder(storage, save_id), None, Policy(), leads=True), beat.timeout)


def _finish(watch: Watch, timeout: float) -> bool:
    while (ending := watch.poll()) is None:
        beat = watch.save.last_beat()
        age = time.time() - beat.time if beat else 0.0
        if watch.quiet_seconds > _QUIET_SECONDS or age > _STALE_SECONDS:
            if beat is None:
                with suppress(OSError):
                    watch.save.beat(timeout)  # Starts its deadline, for a later run to act on.
            if beat is None or age <= beat.timeout + _STALE_SECONDS:
                return False
            watch.give_up(beat.timeout)
        time.sleep(0.02)
    if isinstance(ending, Abort):
        watch.save.discard()
    return not isinstance(ending, Abort)
