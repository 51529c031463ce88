"""Resuming: the latest checkpoint that is sound on every rank."""

import logging
from dataclasses import replace

from ckptd.catalog.listing import Entry, entries
from ckptd.catalog.recovery import recover
from ckptd.errors import CorruptError, NotFoundError
from ckptd.storage import Storage
from ckptd_client.loading.load import Options, State, load_entry
from ckptd_client.loading.report import LoadReport

_log = logging.getLogger("ckptd")
_MAX_LISTINGS = 10


def resume(storage: Storage, state: State, options: Options, timeout: float) -> LoadReport | None:
    ranks = options.ranks
    unfinished = ranks.first(lambda: recover(storage, timeout))
    if unfinished and ranks.rank == 0:
        _log.warning(
            "%d save(s) under %s were begun but never finished, and cannot be resumed from.",
            len(unfinished),
            storage.root,
        )
    corrupt: dict[tuple[object, ...], tuple[Entry, CorruptError]] = {}
    for _ in range(_MAX_LISTINGS):
        try:
            for entry in reversed(ranks.first(lambda: entries(storage))):
                if (entry.path, entry.id) in corrupt:
                    continue
                try:
                    report = load_entry(entry, state, options)
                except CorruptError as error:
                    corrupt[entry.path, entry.id] = entry, error
                    _log.warning("Passing over a corrupt checkpoint: %s", error)
                else:
                    return replace(report, skipped=[entry.path for entry, _ in corrupt.values()])
        except NotFoundError:
            continue  # It was replaced as we read. That makes it neither corrupt nor the last.
        if corrupt:
            faults = "".join(f"\n  {error}" for _, error in corrupt.values())
            raise CorruptError(
                f"Every checkpoint under {storage.root} is corrupt:{faults}\n"
                "Restore one from a backup, or move them away to start afresh."
            )
        return None
    raise NotFoundError(
        f"Checkpoints under {storage.root} keep vanishing. Is another job using it?"
    )
