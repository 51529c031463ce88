"""Training time lost for each checkpoint of GPT-2 small, inside Trainer and Lightning.

python benchmarks/frameworks.py
"""

import argparse
import json
import logging
import os
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import lightning
import torch
import transformers
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from ckptd_client.integrations.lightning import CkptdCheckpointIO
from ckptd_client.integrations.transformers import CkptdTrainer
from measure import in_ms, keep_heap, machine, print_table, sync_files, warm_pages

# Steps in a window, which must outlast the slowest write.
WINDOW = 6
# A step to settle, a window that begins with a save, and a window without.
CYCLE = 1 + 2 * WINDOW
# The first save allocates, and is not counted.
CYCLES = 3
STEPS = CYCLE * CYCLES + 1
ON_GPU = torch.cuda.is_available()
BATCH, LENGTH = (8, 1024) if ON_GPU else (1, 32)
ROWS = [{"input_ids": r, "labels": r} for r in torch.randint(50257, (STEPS * BATCH, LENGTH))]


class Meter:
    def __init__(self, is_peer: bool) -> None:
        self._is_peer = is_peer
        self._starts: list[float] = []

    def begin_step(self) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self._starts.append(time.perf_counter())
        if len(self._starts) % CYCLE == 1 and self._is_peer:
            warm_pages(4 << 30)

    @property
    def is_saving_step(self) -> bool:
        return len(self._starts) % CYCLE == 2

    def lost(self) -> list[float]:
        edges = [self._starts[CYCLE * n + 1 :: WINDOW][:3] for n in range(1, CYCLES)]
        return [(middle - first) - (last - middle) for first, middle, last in edges]


class DurableTrainer(transformers.Trainer):
    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        sync_files(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}"))


class DurableIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(checkpoint, path, storage_options)
        sync_files(Path(path))


def with_trainer(kind: Any, model: Any, folder: str, meter: Meter) -> None:
    class Callback(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            meter.begin_step()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_save = meter.is_saving_step

    settings = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        save_strategy="no",
        report_to=[],
        use_cpu=not ON_GPU,
        disable_tqdm=True,
    )
    trainer = kind(model, settings, train_dataset=ROWS, callbacks=[Callback()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def with_lightning(plugin: Callable[[], Any], model: Any, folder: str, meter: Meter) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.train()

        def on_train_batch_start(self, *_: Any) -> None:
            meter.begin_step()

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch).loss

        def on_train_batch_end(self, *_: Any) -> None:
            if meter.is_saving_step:
                self.trainer.save_checkpoint(
                    f"{folder}/{self.global_step}.ckpt", weights_only=False
                )

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), fused=True)

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        devices=1, max_steps=STEPS, plugins=plugin(), **dict.fromkeys(off, False)
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(ROWS, BATCH))


SYSTEMS = {
    ("Trainer", "ckptd"): partial(with_trainer, CkptdTrainer),
    ("Trainer", "stock"): partial(with_trainer, DurableTrainer),
    ("Lightning", "ckptd"): partial(with_lightning, CkptdCheckpointIO),
    ("Lightning", "stock"): partial(with_lightning, DurableIO),
    ("Lightning", "AsyncCheckpointIO"): partial(
        with_lightning, lambda: AsyncCheckpointIO(DurableIO())
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help=f"each gives {CYCLES - 1} readings")
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="on the disk to measure")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    keep_heap()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    lost: dict[tuple[str, str], list[float]] = {name: [] for name in SYSTEMS}
    for number in range(arguments.rounds):
        for name in random.Random(number).sample(list(SYSTEMS), len(SYSTEMS)):
            with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
                SYSTEMS[name](model, folder, meter := Meter(is_peer=name[1] != "ckptd"))
            lost[name] += meter.lost()
            os.sync()
    print(json.dumps(machine(torch.device("cuda" if ON_GPU else "cpu"))))
    print_table(
        ["Framework", "Saving", "Lost, ms", "Against ckptd"],
        [
            [*name, in_ms(seconds), f"{median(seconds) / median(lost[name[0], 'ckptd']):.1f}x"]
            for name, seconds in lost.items()
        ],
    )


if __name__ == "__main__":
    main()
