"""Buckets in memory behind the real BucketStorage, with a hook before each request."""

from collections import defaultdict
from itertools import count

from obstore.store import MemoryStore

from ckptd.storage import bucket, to_place


class MemoryBuckets:
    def __init__(self, patch):
        self.before_request = lambda: None
        self._stores = defaultdict(MemoryStore)
        self._numbers = count()
        patch.setattr(bucket, "_connect", lambda _, name, __: _Hooked(self._stores[name], self))
        patch.setattr(bucket.BucketStorage, "map", _one_at_a_time)

    def new_root(self):
        return to_place(f"s3://bucket-{next(self._numbers)}/run")

    def keys(self, root):
        found = self._stores[root.bucket].list().collect()
        return [each["path"].removeprefix(f"{root.key}/") for each in found]

    def folders(self, root):
        return {key.partition("/")[0] for key in self.keys(root)} - {".ckptd"}

    def copy_of(self, root):
        """What a crash would leave now, since a request takes effect whole or not at all."""
        copy, source = self.new_root(), self._stores[root.bucket]
        for each in sorted(source.list().collect(), key=lambda each: each["last_modified"]):
            self._stores[copy.bucket].put(each["path"], source.get(each["path"]).bytes())
        return copy

    def pause(self, act, requests, meanwhile):
        """Run `act`, with `meanwhile` after so many of its requests. Return whether it came to
        that, and the result.
        """
        made = count()

        def stand_by():
            if next(made) == requests:
                self.before_request = lambda: None
                meanwhile()

        self.before_request = stand_by
        result = act()
        self.before_request = lambda: None
        return next(made) > requests, result


def _one_at_a_time(storage, send, arguments):
    """So that anything can come between two requests. The last goes first, which is the hard
    order for a lister, and makes a run independent of the order of sets.
    """
    results = {each: send(each) for each in sorted(arguments, reverse=True)}
    return [results[each] for each in arguments]


class _Hooked:
    def __init__(self, store, buckets):
        self._store, self._buckets = store, buckets

    def __getattr__(self, request):
        self._buckets.before_request()
        return getattr(self._store, request)
