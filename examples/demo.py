"""Train on two ranks, die of SIGKILL just after a save, resume, and compare with a calm run."""

import subprocess
import sys
import tempfile
from pathlib import Path

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
LOOPBACK = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def train(title: str, root: Path, *options: str, expect: str = "") -> list[str]:
    """Run train.py and return its lines. `expect` is the death that torchrun should report."""
    print(f"\n{title}", flush=True)
    command = [*TORCHRUN, *LOOPBACK, Path(__file__).with_name("train.py"), root, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = result.stdout.splitlines()
    print(*(f"    {line}" for line in lines), sep="\n")
    if bool(result.returncode) != bool(expect) or expect not in result.stderr:
        sys.exit(f"Training did not end as planned:\n{result.stderr}")
    return lines


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        calm, crashed = Path(folder, "calm"), Path(folder, "crashed")
        expected = train("1. A run that nothing interrupts", calm)
        title = "2. The same run, killed with SIGKILL as soon as save_async(30) returns"
        train(title, crashed, "--crash-at", "30", expect="SIGKILL")
        resumed = train("3. The killed run, started again", crashed)
    if resumed != ["resumed from step-00000030", *expected[4:]]:
        sys.exit("\nThe resumed run differs from the uninterrupted one.")
    print("\nThe resumed run ends with the same weights as the uninterrupted one, bit for bit.")


if __name__ == "__main__":
    main()
