"""The package works away from its checkout, and the demo does what the README says."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parent.parent
SCRIPT = """
import sys, torch, ckptd, ckptd_client
assert all(package.__file__.startswith(sys.argv[1]) for package in (ckptd, ckptd_client))
model = torch.nn.Linear(2, 2)
with ckptd_client.Client("run", socket=sys.argv[2]) as client:
    client.save_async(5, {"model": model})
    fresh = torch.nn.Linear(2, 2)
    assert client.resume({"model": fresh}).step == 5
assert torch.equal(fresh.weight, model.weight)
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_saves_and_resumes(tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(CHECKOUT, project, ignore=shutil.ignore_patterns(".*", "runs", "dist"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=project)
        [requirement] = project.glob("dist/*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *command, cwd=project)
        requirement = f"git+file://{project}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    assert (site / "ckptd" / "py.typed").exists()
    assert (site / "ckptd_client" / "py.typed").exists()
    for unit in (CHECKOUT / "systemd").iterdir():
        assert (site / "share/ckptd/systemd" / unit.name).read_text() == unit.read_text()
    away = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    with subprocess.Popen([site / "bin" / "ckptd", "--socket", "d.sock"], **away) as daemon:
        try:
            run(sys.executable, "-c", SCRIPT, site, "d.sock", **away)
        finally:
            daemon.kill()
    assert "step-00000005" in run(site / "bin" / "ckpt", "ls", "run", **away)


def test_the_demo_resumes_to_the_same_weights_under_torchrun():
    assert "bit for bit" in run(sys.executable, CHECKOUT / "examples" / "demo.py")


def test_the_stall_benchmark_runs(tmp_path):
    options = ["--shape", "small", "--rounds", "1", "--device", "cpu", "--dir", tmp_path]
    systems = ["--systems", "ckptd", "dcp-thread", "bare-copy"]
    assert "| dcp-thread |" in run(
        sys.executable, CHECKOUT / "benchmarks/stall.py", *options, *systems
    )


@pytest.mark.parametrize("name", ["dcp", "trainer", "lightning", "torchtitan", "megatron"])
def test_each_frameworks_example_goes_on_where_it_stopped(tmp_path, name):
    script = [CHECKOUT / "examples" / f"with_{name}.py", tmp_path]
    if name in ("torchtitan", "megatron"):
        script[:0] = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    assert "step 10." in run(sys.executable, *script)
    assert "step 20." in run(sys.executable, *script)


def test_no_xxhash_that_holds_the_gil_can_be_installed():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    [xxhash] = [r for r in map(Requirement, project["dependencies"]) if r.name == "xxhash"]
    assert list(xxhash.specifier.filter(["3.6.0", "4.0.0"])) == ["4.0.0"]
