"""`make gpu`, run whole on a simulated CUDA, with only what a bare GPU image has installed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import simulated_cuda

CHECKOUT = Path(__file__).parent.parent
TINY = "--shape small --tokens 16 --step-ms 0 --rounds 1"
ABSENT = ("boto3", "botocore", "hypothesis", "obstore", "torch_checkpointing", "torchsnapshot")


@pytest.fixture
def make_gpu(tmp_path, monkeypatch):
    """Run it, and return how make ended and the report's sections by their titles."""
    (hidden := tmp_path / "hidden").mkdir()
    for name in ABSENT:
        (hidden / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    monkeypatch.setenv("PYTHONPATH", str(hidden))

    def run(steps="", devices=1):
        report, disk = tmp_path / "gpu.md", tmp_path / "disk"
        options = f"OPTIONS={steps} {TINY} --dir {disk} --out {report}"
        ended = subprocess.run(
            ["make", "-C", CHECKOUT, "gpu", f"PYTHON={sys.executable}", options],
            env=os.environ | simulated_cuda.environment(devices),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert report.exists(), ended.stdout
        assert report.read_text() in ended.stdout
        assert not list(disk.iterdir())
        _, *parts = re.split(r"(?m)^#+ (.*)\n", report.read_text())
        return ended, dict(zip(parts[::2], parts[1::2], strict=True))

    return run


def table_in(section):
    """Each row by its first cell, and each of its cells by the heading."""
    headings, *rows = (line.split("|")[1:-1] for line in re.findall(r"(?m)^\| .*", section))
    return {
        row[0].strip(): {h.strip(): cell.strip() for h, cell in zip(headings, row, strict=True)}
        for row in rows
    }


def results_in(sections):
    return {step: row["Result"] for step, row in table_in(sections["ckptd on a GPU"]).items()}


@pytest.mark.timeout(600)
def test_every_step_passes_and_is_reported(make_gpu):
    ended, sections = make_gpu(devices=2)
    steps = ("tests", "stall", "full", "fsdp", "drain", "load")
    assert results_in(sections) == dict.fromkeys(steps, "passed"), ended.stdout
    assert ended.returncode == 0
    assert "This GPU is simulated" in sections["ckptd on a GPU"]
    assert " passed" in sections["Tests"]

    roomy = table_in(sections["Training time lost"])
    full = table_in(sections["Training time lost on a nearly full device"])
    assert {"ckptd-overlap", "dcp-thread", "dcp-thread-overlap"} < set(roomy)
    assert float(roomy["ckptd"]["Scratch, GB"]) > 0
    assert [float(row["Scratch, GB"]) for row in full.values()] == [0, 0]
    assert "Skipping torchsnapshot" in sections["Training time lost"]
    assert "on 2 ranks" in sections["Training time lost under FSDP2"]
    assert len(table_in(sections["Drain"])) == len(table_in(sections["Load"])) == 4

    targets = table_in(sections["Targets"]).values()
    assert len(targets) == 16
    assert all(row["Met"] == "simulated" and row["Result"] != "not measured" for row in targets)


def test_a_failing_step_is_reported_and_the_next_still_runs(make_gpu, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-option")
    ended, sections = make_gpu("tests drain")
    assert results_in(sections) == {"tests": "failed with status 4", "drain": "passed"}
    assert ended.returncode != 0
    assert "--no-such-option" in sections["Tests"]


def test_a_hanging_step_is_stopped_with_the_daemons_that_it_detached(tmp_path):
    step = """if True:
        import os, time
        if not os.fork():
            os.setsid()
            if daemon := os.fork():
                print(daemon, flush=True)
                os._exit(0)
        time.sleep(600)
    """
    runner = """if True:
        import os, sys, isolation
        print(isolation.run_isolated([sys.executable, "-c", sys.argv[1]], dict(os.environ), 2, 3))
    """
    with (tmp_path / "log").open("w") as log:
        failure = subprocess.check_output(
            [sys.executable, "-c", runner, step], cwd=CHECKOUT / "benchmarks", stderr=log
        )
    assert failure == b"stopped after 3 s\n"
    daemon, _, stack = (tmp_path / "log").read_text().partition("\n")
    assert not psutil.pid_exists(int(daemon))
    assert 'File "<string>", line 8' in stack
