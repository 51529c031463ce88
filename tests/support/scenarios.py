"""What must hold after a crash and after a race, on either kind of storage."""

import os
from contextlib import suppress
from functools import partial

from ckptd.catalog import recovery
from ckptd.catalog.commit import SaveFolder
from ckptd.catalog.listing import entries
from ckptd.catalog.runs import claim_run
from ckptd.catalog.watch import Published
from ckptd.format.names import SaveId
from ckptd.format.retention import Policy
from ckptd.storage import open_storage
from support.simulation import RANKS, commit, hand_over, see_through, whole_saves

FIRST, SECOND, THIRD, NEXT_RUN = SaveId(1, 0), SaveId(1, 1), SaveId(1, 2), SaveId(2, 0)
WAYS = {
    "kept": {},
    "pruned": {"policy": Policy(keep_last=1)},
    "displaced": {"name": "last"},
    "overwritten": {"name": "last", "overwrite": True},
}
SEEDS = range(int(os.environ.get("INTERLEAVINGS", "60")))


def recover(root):
    return recovery.recover(open_storage(root), timeout=60)


def check_recovery(scene, way, last_acknowledged):
    """After a crash in the SECOND save. Return the latest checkpoint before recovery and after."""
    before = whole_saves(scene)
    assert max(before) >= last_acknowledged
    had_all_votes = len(SaveFolder(open_storage(scene), SECOND).voters()) == RANKS
    recover(scene)
    after = whole_saves(scene)
    assert max(after) == (SECOND if had_all_votes else max(before))
    assert len(set(after)) == len(after)
    assert FIRST in after or way in ("pruned", "overwritten")
    return max(before), max(after)


def check_next_run(scene, way):
    assert isinstance(commit(scene, NEXT_RUN, **WAYS[way]), Published)
    assert whole_saves(scene)[-1] == NEXT_RUN


def race(root, way, interleaving):
    """Two more saves, with everybody who may take part. Return those that were committed."""
    options, seed, storage = dict(WAYS[way]), interleaving.seed, open_storage(root)
    policy = options.pop("policy", None)

    def daemon(rank, leads):
        found = []
        for save_id in (SECOND, THIRD):
            with suppress(FileNotFoundError):  # The folder went while it was being made.
                hand_over(root, save_id, rank, **options)
            found.append(isinstance(see_through(root, save_id, policy, leads), Published))
        return found

    claim_run(storage)
    commit(root, FIRST, **options)
    actors = {
        "leader": partial(daemon, 0, True),
        "follower": partial(daemon, 1, False),
        "second hand-over": partial(daemon, 1, False),
        "recoverer": lambda: [recover(root) for _ in range(3)],
        "lister": lambda: [entries(storage) for _ in range(8)],
    }
    if seed % 3 == 0:
        actors["deadline"] = lambda: [
            *(entries(storage) for _ in range(seed % 21)),
            SaveFolder(storage, SECOND).abort("too late"),
        ]
    results = interleaving.run(actors)

    assert results["leader"] == results["follower"] == results["second hand-over"], seed
    assert all(found and not any(e.damage for e in found) for found in results["lister"]), seed
    committed = [
        FIRST,
        *(i for i, ok in zip((SECOND, THIRD), results["leader"], strict=True) if ok),
    ]
    assert committed == [FIRST, SECOND, THIRD] or "deadline" in actors, seed
    recover(root)
    expected = committed[-1:] if way in ("pruned", "overwritten") else committed
    assert whole_saves(root) == expected, seed
    return committed
