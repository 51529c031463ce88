"""The commit in a bucket, through a crash at every request and through races."""

from functools import partial
from itertools import combinations, count

import pytest

from ckptd.catalog import recovery
from ckptd.catalog.commit import SAVES, Abort, SaveFolder
from ckptd.catalog.listing import entries
from ckptd.catalog.pruning import remove
from ckptd.catalog.watch import Published
from ckptd.storage import open_storage
from ckptd.storage.bucket import BucketStorage
from support.memory_buckets import MemoryBuckets
from support.scenarios import (
    FIRST,
    SECOND,
    SEEDS,
    THIRD,
    WAYS,
    check_next_run,
    check_recovery,
    race,
    recover,
)
from support.simulation import RANKS, Interleaving, commit, hand_over, see_through, whole_saves


@pytest.fixture
def buckets(monkeypatch):
    monkeypatch.setattr(recovery, "_QUIET_SECONDS", -1)
    return MemoryBuckets(monkeypatch)


def listed(root):
    return {entry.path.name for entry in entries(open_storage(root))}


def in_flight(root):
    return open_storage(root).names(SAVES)


def vote(root, save_id, policy=None, **options):
    for rank in range(RANKS):
        hand_over(root, save_id, rank, **options)


def crashes_during(buckets, root, act):
    """A copy of the root as it is before each request that finds it changed, and at the end."""
    scenes = {}

    def take_scene():
        if (keys := tuple(buckets.keys(root))) not in scenes:
            scenes[keys] = buckets.copy_of(root)

    buckets.before_request = take_scene
    act()
    buckets.before_request = lambda: None
    take_scene()
    return list(scenes.values())


@pytest.mark.parametrize("way", WAYS)
def test_a_crash_at_any_request_tears_nothing_and_loses_nothing(buckets, way):
    commit(root := buckets.new_root(), FIRST, **WAYS[way])
    seen = set()
    for scene in crashes_during(buckets, root, partial(commit, root, SECOND, **WAYS[way])):
        seen.add(latest := check_recovery(scene, way, FIRST))
        if latest[1] == SECOND:
            assert (buckets.folders(scene), in_flight(scene)) == (listed(scene), [])
            assert way != "overwritten" or whole_saves(scene) == [SECOND]
        check_next_run(scene, way)
    assert seen == {(FIRST, FIRST), (FIRST, SECOND), (SECOND, SECOND)}


def test_a_crash_while_an_aborted_save_is_removed_leaves_the_rest_to_recovery(buckets):
    commit(root := buckets.new_root(), FIRST)
    vote(root, SECOND)
    SaveFolder(open_storage(root), SECOND).abort("too late")
    scenes = crashes_during(buckets, root, partial(recover, root))
    for scene in scenes:
        recover(scene)
        assert whole_saves(scene) == [FIRST]
        assert (buckets.folders(scene), in_flight(scene)) == (listed(scene), [])
        assert commit(scene, SECOND) == Abort("too late")
    assert len(scenes) > 2 * RANKS


@pytest.mark.parametrize("way", WAYS)
def test_daemons_a_recoverer_and_retention_may_race_in_any_order(buckets, way):
    endings = set()
    for seed in SEEDS:
        root, interleaving = buckets.new_root(), Interleaving(seed)
        buckets.before_request = interleaving.maybe_switch
        endings.add(len(committed := race(root, way, interleaving)))
        # The simulated daemons, unlike real ones, do not clear up after an abort.
        assert SECOND not in committed or buckets.folders(root) == listed(root), seed
    assert endings == {2, 3}


@pytest.mark.parametrize("way", ["pruned", "overwritten"])
def test_a_publisher_that_stalls_anywhere_brings_back_nothing(buckets, way):
    policy = WAYS[way].get("policy")

    def check():
        buckets.before_request = lambda: None
        assert whole_saves(root) == [THIRD], requests
        buckets.before_request = check

    def overtake_and_keep_checking():
        see_through(root, SECOND, policy)
        commit(root, THIRD, **WAYS[way])
        check()

    for requests in count():
        commit(root := buckets.new_root(), FIRST, **WAYS[way])
        vote(root, SECOND, **WAYS[way])
        publish = partial(see_through, root, SECOND, policy)
        stalled, ending = buckets.pause(publish, requests, overtake_and_keep_checking)
        assert isinstance(ending, Published), requests
        if not stalled:
            break
        recover(root)
        assert whole_saves(root) == [THIRD], requests
        assert (buckets.folders(root), in_flight(root)) == (listed(root), []), requests
    assert requests > 20


def test_a_stalled_overwrite_of_a_checkpoint_that_was_then_removed_takes_no_other(buckets):
    def overtake_and_remove():
        remove(open_storage(root), see_through(root, THIRD).folder, THIRD)

    for requests in count():
        commit(root := buckets.new_root(), FIRST, name="last")
        commit(root, SECOND, name="last")
        vote(root, THIRD, name="last", overwrite=True)
        if not buckets.pause(partial(see_through, root, THIRD), requests, overtake_and_remove)[0]:
            break
        recover(root)
        assert whole_saves(root) == [FIRST], requests
    assert requests > 20


def test_a_lister_that_stalls_twice_never_finds_the_root_empty(buckets, monkeypatch):
    def list_while_replaced(root, stalls):
        made = count()

        def replace():
            if save_id := stalls.get(next(made)):
                buckets.before_request = lambda: None
                see_through(root, save_id, **WAYS["pruned"])
                buckets.before_request = replace

        buckets.before_request = replace
        return entries(open_storage(root))

    commit(start := buckets.new_root(), FIRST)
    vote(start, SECOND)
    vote(start, THIRD)
    # Deletions lag, so the folders' names tell the lister nothing.
    monkeypatch.setattr(BucketStorage, "_delete", lambda *_: None)
    for first, second in combinations(range(16), 2):
        stalls = {first: SECOND, second: THIRD}
        assert list_while_replaced(buckets.copy_of(start), stalls), stalls
