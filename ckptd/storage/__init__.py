"""Where checkpoints are kept. Every write, rename and fsync in ckptd goes through a `Storage`."""

import os
from collections.abc import Mapping
from pathlib import Path

from ckptd.errors import CheckpointError
from ckptd.storage.base import MAX_READ_BYTES, Storage
from ckptd.storage.posix import PosixStorage
from ckptd.storage.url import Place, Url, to_place

__all__ = ["MAX_READ_BYTES", "Place", "PosixStorage", "Storage", "Url", "open_storage", "to_place"]


def open_storage(
    root: str | os.PathLike[str], umask: int = 0, settings: Mapping[str, str] | None = None
) -> Storage:
    """`settings` are a bucket's endpoint and credentials, by default from the environment."""
    if isinstance(place := to_place(root), Path):
        return PosixStorage(place, umask)
    try:
        from ckptd.storage.bucket import BucketStorage
    except ImportError:
        raise CheckpointError(
            f"{place} is in a bucket, which needs obstore. Install ckptd's extra `s3`."
        ) from None
    return BucketStorage(place, settings)
