"""Checksums: XXH3, over small documents whole and over tensors in blocks."""

from xxhash import xxh3_64_digest, xxh3_128_hexdigest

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


def block_count(nbytes: int, block_bytes: int) -> int:
    return -(-nbytes // block_bytes)
