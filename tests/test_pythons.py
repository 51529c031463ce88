"""Saving and resuming on Pythons that were built against old headers, as conda-forge's are."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest

from ckptd_client import checkpoints
from support.daemons import wait_until
from support.worlds import run_script

CHECKOUT = Path(__file__).parent.parent
# Removes, at startup, whatever some build of conda-forge's Python 3.11 to 3.13 lacks.
SITECUSTOMIZE = """
import fcntl, mmap, os, signal
for module, prefixes in [
    (os, ("memfd_create", "MFD_", "pidfd_open", "P_PIDFD", "copy_file_range", "RWF_", "O_PATH")),
    (fcntl, ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_")),
    (mmap, ("MADV_FREE", "MADV_HUGEPAGE", "MADV_NOHUGEPAGE")),
    (signal, ("pidfd_send_signal",)),
]:
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)
os.__all__ = [name for name in os.__all__ if hasattr(os, name)]
"""
TRAINER = """
    client = Client(sys.argv[1], socket=sys.argv[2])
    state = {"weight": torch.zeros(1_000_000)}
    resumed = client.resume(state)
    step = resumed.step if resumed else 0
    assert state["weight"].eq(step).all()
    print(step, resumed.bytes_from_memory if resumed else 0, flush=True)
    state["weight"] += 1
    client.save_async(step + 1, state)
    os.killpg(0, signal.SIGKILL)
"""


@pytest.fixture(params=["stripped", "conda-forge"])
def other_python(request, tmp_path, monkeypatch):
    """Makes the trainers and daemons that the test starts run on another Python."""
    paths = [CHECKOUT, CHECKOUT / "client", sysconfig.get_path("purelib")]
    if request.param == "stripped":
        (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
        paths.insert(0, tmp_path)
    elif python := os.environ.get("CKPTD_TEST_PYTHON"):
        monkeypatch.setattr(sys, "executable", python)
    else:
        pytest.skip("set CKPTD_TEST_PYTHON to a conda-forge Python of this minor version")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))


def test_saves_and_resumes_survive_killed_trainers_and_a_killed_daemon(root, other_python, daemon):
    def train_and_die():
        before = len(checkpoints(root)) if root.exists() else 0
        trainer = run_script(TRAINER, root, daemon.socket)
        assert trainer.returncode == -9, trainer.stderr
        wait_until(lambda: len(checkpoints(root)) > before and daemon.status().kept)
        return trainer.stdout.split()

    assert train_and_die() == ["0", "0"]
    assert train_and_die() == ["1", "4000000"]
    daemon.kill()
    daemon.start()
    assert train_and_die() == ["2", "0"]
