"""Checksums: XXH3, over small documents whole and over tensors in blocks."""

from collections.abc import Iterable

from xxhash import xxh3_64, xxh3_64_digest, xxh3_128_hexdigest

# A reader fetches whole blocks, so this bounds what a partial read wastes at either end.
BLOCK_BYTES = 256 << 10
SUM_BYTES = 8


def digest(data: bytes | memoryview) -> str:
    return xxh3_128_hexdigest(data)


def block_sums(data: memoryview, block_bytes: int) -> bytes:
    if 0 < len(data) <= block_bytes:
        return xxh3_64_digest(data)
    starts = range(0, len(data), block_bytes)
    return b"".join([xxh3_64_digest(data[start : start + block_bytes]) for start in starts])


def sums_of(data: memoryview, blocks: Iterable[slice]) -> bytes:
    return b"".join(map(xxh3_64_digest, map(data.__getitem__, blocks)))


class Summer:
    """As `sums_of`, for blocks that lie end to end and bytes that come in other portions."""

    def __init__(self, blocks: Iterable[slice]) -> None:
        self._blocks = (block.stop - block.start for block in blocks)
        self._left = next(self._blocks, 0)
        self._state = xxh3_64()
        self._sums: list[bytes] = []

    def add(self, data: memoryview) -> None:
        while data and self._left:
            taken, data = data[: self._left], data[self._left :]
            self._state.update(taken)
            self._left -= len(taken)
            if not self._left:
                self._sums.append(self._state.digest())
                self._state.reset()
                self._left = next(self._blocks, 0)

    def sums(self) -> bytes:
        return b"".join(self._sums)


def block_count(nbytes: int, block_bytes: int) -> int:
    return -(-nbytes // block_bytes)
