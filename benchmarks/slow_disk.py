"""A slow disk for the benchmarks: ext4 on a loop device of its own, with its writes throttled."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

# At the top, so that it also holds for the kernel's write-back of the page cache.
_THROTTLE = Path("/sys/fs/cgroup/blkio/blkio.throttle.write_bps_device")
_BYTES = 24 << 30


def can_make_one() -> bool:
    """It takes root, and version 1 of cgroups."""
    return os.access(_THROTTLE, os.W_OK)


@contextmanager
def slow_disk(under: Path, bytes_per_second: int) -> Iterator[Path]:
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(dir=under)))
        image, mount = folder / "image", folder / "mount"
        mount.mkdir()
        _run("truncate", "--size", str(_BYTES), image)
        device = _run("losetup", "--find", "--show", "--direct-io=on", image)
        undo.callback(_run, "losetup", "--detach", device)
        _run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", device)
        _run("mount", device, mount)
        undo.callback(_run, "umount", "--lazy", mount)
        number = os.stat(device).st_rdev
        rule = f"{os.major(number)}:{os.minor(number)}"
        _THROTTLE.write_text(f"{rule} {bytes_per_second}")
        undo.callback(_THROTTLE.write_text, f"{rule} 0")
        yield mount


def _run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()
