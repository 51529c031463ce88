"""A short run of benchmarks/chaos.py: real trainers and daemons, killed at random."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "benchmarks" / "chaos.py"


def test_random_kills_tear_nothing_and_lose_nothing(tmp_path):
    command = [sys.executable, SCRIPT, "--kills", "30", "--seed", "0", "--folder", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = (line.rsplit(maxsplit=1) for line in result.stdout.splitlines())
    figures = {name: int(number) for name, number in rows}
    assert figures["kills"] == 30
    for name in ("kills with a save in flight", "daemons killed", "checkpoints read back"):
        assert figures[name] > 0, name
    assert figures["resumes"] > 1
