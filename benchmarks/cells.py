"""Every run that goes into docs/benchmarks.md."""

from typing import NamedTuple


class Cell(NamedTuple):
    script: str
    options: str
    ranks: int = 1
    # Bytes a second that the disk is held to.
    disk_speed: int | None = None
    # For torch, if not one for each core.
    threads: int | None = None


# The modes that are left out lose to these wherever all are run.
_BEST = (
    "--systems ckptd ckptd-overlap torch.save safetensors dcp-sync dcp-thread dcp-thread-overlap "
    "torch_checkpointing-overlap torchsnapshot bare-copy bare-disk"
)
_FEW = "--systems ckptd ckptd-overlap torch.save safetensors bare-copy bare-disk"


def _saves(options: str, ranks: int = 1, disk_speed: int | None = None, rounds: int = 5) -> Cell:
    return Cell("stall.py", f"{options} --rounds {rounds} {_BEST}", ranks, disk_speed)


def _loads(options: str, ranks: int = 1, rounds: int = 3) -> Cell:
    return Cell("restore.py", f"{options} --rounds {rounds}", ranks)


SAVES = {
    "gpt2": Cell("stall.py", "--rounds 7"),
    "gpt2, DDP": _saves("", ranks=2),
    "gpt2, FSDP2": _saves("--parallel fsdp", ranks=2),
    "gpt2, back to back": _saves("--saves 3", rounds=3),
    "gpt2, slow disk": _saves("", disk_speed=500_000_000, rounds=3),
    "mixed": _saves("--shape mixed", rounds=3),
    "one-tensor": _saves("--shape one-tensor", rounds=3),
    "lora": _saves("--shape lora"),
    "strided": _saves("--shape strided"),
    "experts": _saves("--shape experts"),
    "experts, dicts": _saves("--shape experts --plain"),
    "experts, FSDP2": _saves("--shape experts --parallel fsdp", ranks=2, rounds=3),
    "small, every step": Cell("stall.py", "--shape small --saves 10 --rounds 5"),
    "small, few systems": Cell("stall.py", f"--shape small --saves 20 --rounds 7 {_FEW}"),
    "small, a core to spare": _saves("--shape small --saves 10")._replace(threads=1),
    "values": _saves("--shape values"),
    "convnet": _saves("--shape convnet"),
    "quantized": _saves("--shape quantized"),
}
LOADS = {
    "gpt2": _loads("", rounds=5),
    "gpt2, FSDP2 into DDP": _loads("--parallel fsdp --into ddp", ranks=2),
    "mixed": _loads("--shape mixed"),
    "one-tensor": _loads("--shape one-tensor"),
    "strided": _loads("--shape strided"),
    "experts": _loads("--shape experts"),
    "small": _loads("--shape small"),
    "values": _loads("--shape values"),
    "convnet": _loads("--shape convnet"),
    "quantized": _loads("--shape quantized"),
}
_ADAPTERS = "ckptd ckptd-dcp-api ckptd-megatron ckptd-torchtitan torchtitan-async"
# These print their own tables.
OTHERS = {
    "overhead": Cell("overhead.py", ""),
    "restart": Cell("restart.py", ""),
    "commands": Cell("commands.py", ""),
    "adapters": Cell("stall.py", f"--rounds 5 --all --systems {_ADAPTERS}"),
    "frameworks": Cell("frameworks.py", "--rounds 2"),
    "export": Cell("export.py", "--gigabytes 1"),
    "bucket": Cell("bucket.py", "--rounds 5"),
    "scale": Cell("scale.py", ""),
}
