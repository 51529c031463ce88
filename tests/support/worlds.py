"""Running a test's function on several real ranks, and whole scripts in processes of their own."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from datetime import timedelta
from multiprocessing import forkserver
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

# Forking from a server that has done the imports starts a rank in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["ckptd_client", "torch._dynamo", "torch.distributed.fsdp", "pytest"]
)


def run_ranks(size, work, *args, backend="gloo", seconds=120):
    """Return what `work(rank, *args)` returned on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _context.Process(
                target=_rank, args=(rank, size, folder, backend, dict(os.environ), work, args)
            )
            for rank in range(size)
        ]
        deadline = time.monotonic() + seconds
        try:
            for process in ranks:
                process.start()
            while any(p.is_alive() for p in ranks) and not any(p.exitcode for p in ranks):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.01)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        errors = [path.read_text() for path in sorted(Path(folder).glob("*.error"))]
        assert not errors, "\n".join(errors)
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(size)]


def _rank(rank, size, folder, backend, environment, work, args):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # The server may have settled on one already.
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            backend, f"file://{folder}/store", timedelta(seconds=90), world_size=size, rank=rank
        )
        result = work(rank, *args)
        dist.barrier()
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(result))
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def stop_server():
    forkserver._forkserver._stop()


def own_mounts():
    """A prefix that runs a command where it can mount things, unseen by anything else."""
    prefix = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*prefix, "mount", "-t", "tmpfs", "none", "/dev/shm"]).returncode:
        pytest.skip("this user may not make a mount namespace")
    return prefix


def run_script(script, *args, under=(), **options):
    prelude = "import os, signal, sys, torch\nfrom ckptd_client import *\n"
    return subprocess.run(
        [*under, sys.executable, "-c", prelude + textwrap.dedent(script), *map(str, args)],
        capture_output=True,
        text=True,
        timeout=120,
        start_new_session=True,
        **options,
    )
