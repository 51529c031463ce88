"""A daemon on faulty storage: python faults.py FAULT SWITCH --socket PATH."""

import errno
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

from ckptd.daemon.main import main
from ckptd.storage import PosixStorage


def fires():
    if switch.exists():
        Path(f"{switch}-fired").touch()
    return switch.exists()


class FullDisk(PosixStorage):
    """Shards no longer fit."""

    def put_image(self, *args, **kwargs):
        if fires():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().put_image(*args, **kwargs)


class ReadOnly(PosixStorage):
    """Nothing can be written, not even an abort."""

    def _write(self, *args, **kwargs):
        if fires():
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        super()._write(*args, **kwargs)


class HeldOptimizer(PosixStorage):
    """Writes the model's shards, and hangs in the optimizer's."""

    def put_image(self, path, *args, **kwargs):
        while "/optimizer" in path and fires():
            time.sleep(0.01)
        return super().put_image(path, *args, **kwargs)


class SlowDisk(PosixStorage):
    """Makes progress all the time, and takes three seconds over each shard."""

    def put_image(self, *args, progress, **kwargs):
        for _ in range(30 * fires()):
            time.sleep(0.1)
            progress()
        return super().put_image(*args, progress=progress, **kwargs)


class ShortWrites(PosixStorage):
    """The kernel accepts half of each write."""

    def __init__(self, *args):
        super().__init__(*args)
        os.pwritev = lambda fd, data, at: os.pwrite(
            fd, data[0][: (len(data[0]) + 1) // 2] if fires() else data[0], at
        )


class LateListing(PosixStorage):
    """Votes stay out of the first few listings, as behind an attribute cache."""

    listings = 0

    def names(self, folder):
        found = super().names(folder)
        if folder.endswith("/ranks") and found and self.listings < 5 and fires():
            self.listings += 1
            return []
        return found


class ScarceMemory(PosixStorage):
    """Storage is sound, but the host has next to no memory left."""

    def __init__(self, *args):
        super().__init__(*args)
        psutil.virtual_memory = lambda: SimpleNamespace(total=100, available=1 if fires() else 99)


fault, switch = globals()[sys.argv.pop(1)], Path(sys.argv.pop(1))
main(fault)
