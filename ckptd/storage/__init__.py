"""Where checkpoints are kept. Every write, rename and fsync in ckptd goes through `Storage`."""

from ckptd.storage.posix import MAX_READ_BYTES, Storage

__all__ = ["MAX_READ_BYTES", "Storage"]
