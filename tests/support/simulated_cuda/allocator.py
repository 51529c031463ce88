"""The accounts of torch's caching allocator for one device. It holds no real memory."""

from collections import Counter, defaultdict
from dataclasses import dataclass

MIB = 1 << 20


@dataclass(eq=False)
class Segment:
    """Memory from the driver. Its free bytes count as one range, wherever the blocks lie."""

    size: int
    free: int

    @property
    def split_bytes(self):
        return self.free if self.free < self.size else 0


class Allocator:
    def __init__(self):
        self.total_bytes = self.outside_bytes = 0
        self.fraction = 1.0
        self.current, self.peak, self.counts = Counter(), Counter(), Counter()
        # By owner (a stream's queue or a graph's pool), and by whether the blocks are small.
        self._segments = defaultdict(list)

    @property
    def free_bytes(self):
        return self.total_bytes - self.outside_bytes - self.current["reserved"]

    def take_cached(self, owner, nbytes):
        """Take a block from the owner's best-fitting segment, and return that segment or None."""
        fits = [each for each in self._segments[owner, nbytes <= MIB] if each.free >= nbytes]
        segment = min(fits, key=lambda each: each.free, default=None)
        return segment and self._use(segment, nbytes)

    def take_new(self, owner, nbytes):
        """Take a block from a new segment, and return that segment or None."""
        size = 20 * MIB if MIB < nbytes < 10 * MIB else nbytes + -nbytes % (2 * MIB)
        allowed = self.fraction * self.total_bytes - self.current["reserved"]
        if size > min(self.free_bytes, allowed):
            return None
        self._segments[owner, nbytes <= MIB].append(segment := Segment(size, size))
        self._add("reserved", size)
        self.counts["num_device_alloc"] += 1
        return self._use(segment, nbytes)

    def give_back(self, segment, nbytes):
        self._use(segment, -nbytes)

    def release_cached(self):
        """Return unused segments to the driver, and say whether there were any."""
        before = self.current["reserved"]
        for (owner, _), segments in self._segments.items():
            for segment in [s for s in segments if s.free == s.size and not owner.is_private]:
                segments.remove(segment)
                self._add("reserved", -segment.size)
                self.counts["num_device_free"] += 1
        return self.current["reserved"] < before

    def reset_peaks(self):
        self.peak = self.current.copy()

    def statistics(self):
        counts = ("num_device_alloc", "num_device_free", "num_alloc_retries", "num_ooms")
        return {name: self.counts[name] for name in counts} | {
            f"{name}_bytes": {
                "all": {
                    "current": self.current[name],
                    "peak": self.peak[name],
                    "freed": self.counts[name],
                }
            }
            for name in ("active", "allocated", "inactive_split", "reserved")
        }

    def _use(self, segment, nbytes):
        before = segment.split_bytes
        segment.free -= nbytes
        self._add("inactive_split", segment.split_bytes - before)
        self._add("active", nbytes)
        self._add("allocated", nbytes)
        return segment

    def _add(self, name, nbytes):
        self.current[name] += nbytes
        self.counts[name] += max(-nbytes, 0)
        self.peak[name] = max(self.peak[name], self.current[name])
