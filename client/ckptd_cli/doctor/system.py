"""Checks of this host: Python, the kernel, resource limits, memory and cores."""

import importlib
import mmap
import os
import platform
import re
import resource
from collections.abc import Iterator, Sequence, Set

from ckptd import host, linux
from ckptd_cli.doctor.findings import Finding, describe, failed, ok, warning

# A rank holds a descriptor for each part of two snapshots, beside those of NCCL and data loaders.
_FEW_FILES = 1024


def check_python() -> Iterator[Finding]:
    torch, xxhash = _version("torch", "__version__"), _version("xxhash", "VERSION")
    text = f"Python {platform.python_version()}, torch {torch}, xxhash {xxhash}."
    if _numbers(torch) < [2, 11]:
        yield failed(f"{text} ckptd needs torch 2.11 or later.", "pip install 'torch>=2.11'")
    elif _numbers(xxhash) < [4]:
        yield warning(
            f"{text} xxhash before 4 holds the GIL while it hashes, which slows training.",
            "pip install 'xxhash>=4'",
        )
    else:
        yield ok(text)


def check_kernel() -> Iterator[Finding]:
    fd = linux.sealed_memfd("ckptd-doctor", mmap.PAGESIZE)
    try:
        mmap.mmap(fd, mmap.PAGESIZE).close()
        if linux.can_shrink(fd):
            raise OSError("the kernel ignores seals")
    finally:
        os.close(fd)
    try:
        os.close(linux.pidfd(os.getpid()))
    except OSError as error:
        yield warning(
            f"Linux {platform.release()} has sealed memfds, but pidfd_open fails: "
            f"{describe(error)} A trainer's death goes unnoticed while a child holds its socket.",
            "Use Linux 5.3 or later, and allow pidfd_open in the container's seccomp profile.",
        )
    else:
        yield ok(f"Linux {platform.release()} has sealed memfds and pidfds.")


def check_limits() -> Iterator[Finding]:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files < _FEW_FILES:
        yield warning(
            "Only {open_files} open files are allowed, and a large state may need more.",
            f"Raise `ulimit -n` to {_FEW_FILES} or more.",
            open_files=files,
        )
    else:
        yield ok("Up to {open_files} open files.", open_files=files)
    if (largest := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        yield warning(
            "Files and shared memory are limited to {file_bytes} each. A larger part cannot be "
            "saved, and parts can be as large as 2 GiB.",
            "Run `ulimit -f unlimited` before the job.",
            file_bytes=largest,
        )


def check_resources(affinities: Sequence[Set[int]]) -> Iterator[Finding]:
    """`affinities` are those of all the ranks on this node."""
    yield ok(
        "{available_bytes} of memory is available on the node. Each of its {ranks} rank(s) has "
        "{cores} core(s), and {budget_bytes} for snapshots.",
        available_bytes=host.available_bytes(host.membership()),
        ranks=len(affinities),
        cores=host.share_of_cores(affinities),
        budget_bytes=host.snapshot_budget(len(affinities)),
    )


def _version(module: str, attribute: str) -> str:
    try:
        return str(getattr(importlib.import_module(module), attribute))
    except Exception:  # The caller reports it, as a version that is too old.
        return "missing"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
