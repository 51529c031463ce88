"""Where checkpoints are kept. Every write, rename and fsync in ckptd goes through `Storage`."""

from ckptd.storage.posix import Storage

__all__ = ["Storage"]
