"""Hugging Face's Trainer, with ckptd and without, must end up the same."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from peft import PeftModel
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from ckptd_client import CheckpointError, convert, diff, read
from ckptd_client.integrations.transformers import CkptdMixin, CkptdTrainer
from support.pretrained import logits, tiny_gpt, with_lora
from support.states import assert_same
from support.worlds import run_ranks

ROWS = torch.randint(33, (24, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
# The best comes early, so that rotation has to keep it.
SCORES = {2: 0.5, 4: 0.1, 6: 0.7, 8: 0.3, 10: 0.9, 12: 0.8}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}


class Interruption(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            raise InterruptedError


def make(kind, folder, lora=False, fsdp=False, callbacks=(), processor=None, **settings):
    model = with_lora(tiny_gpt(), lora_dropout=0.1) if lora else tiny_gpt()
    defaults = {"max_steps": 12, "save_steps": 2, "per_device_train_batch_size": 2}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    if "load_best_model_at_end" in settings:
        settings |= {"metric_for_best_model": "score", "greater_is_better": False}
    trainer = kind(
        model,
        TrainingArguments(str(folder), learning_rate=0.01, **defaults | quiet | settings),
        train_dataset=DATA,
        eval_dataset=DATA[:4],
        processing_class=processor,
        data_collator=torch.utils.data.default_collate,
        compute_metrics=lambda _: {"score": SCORES[trainer.state.global_step]},
        callbacks=list(callbacks),
    )
    if fsdp:  # Accelerate turns it on only for GPUs, though it runs as well without.
        state = trainer.accelerator.state
        state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=False,
        )
    return trainer


def outcome(trainer):
    weights = trainer.model.state_dict().items()
    names = sorted(path.name for path in Path(trainer.args.output_dir).glob("[!.]*"))
    best = trainer.state.best_model_checkpoint
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in weights}
    return whole, names, best and Path(best).name


def compare(folder, **settings):
    (stock := make(Trainer, folder / "stock", **settings)).train()
    interrupted = make(CkptdTrainer, folder / "ours", callbacks=[Interruption()], **settings)
    with pytest.raises(InterruptedError):
        interrupted.train()
    interrupted.wait_for_checkpoints()
    interrupted.accelerator.wait_for_everyone()
    (ours := make(CkptdTrainer, folder / "ours", **settings)).train(resume_from_checkpoint=True)
    ours.accelerator.wait_for_everyone()
    assert_same(outcome(ours), outcome(stock))


def assert_loads_in_place(folder, lora):
    def pretrained(path):
        if lora:
            return PeftModel.from_pretrained(tiny_gpt(), path)
        model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
        assert not any(report.values())
        return model

    ours, stock = (folder / name / "checkpoint-12" for name in ("ours", "stock"))
    assert torch.equal(logits(pretrained(ours)), logits(pretrained(stock)))
    written = sum(path.stat().st_size for path in ours.rglob("*.safetensors"))
    assert written == sum(p.stat().st_size for p in ours.glob("*/*.safetensors")) or lora
    assert not diff(stock, convert(ours, folder / "exported", to="hf"))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{"save_total_limit": 2}, {"save_total_limit": 3, **BEST}, {"save_total_limit": 1, **BEST}],
)
def test_one_process_equals_stock(tmp_path, lora, settings):
    compare(tmp_path, lora=lora, **settings)
    if settings["save_total_limit"] > 1:
        assert_loads_in_place(tmp_path, lora)


def _compare(rank, folder, settings):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    compare(folder, save_total_limit=2, **settings)
    assert dist.get_world_size() == 2


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("fsdp", [False, True])
def test_two_ranks_equal_stock(tmp_path, lora, fsdp):
    run_ranks(2, _compare, tmp_path, {"lora": lora, "fsdp": fsdp, **BEST})
    assert len(list(tmp_path.glob("ours/checkpoint-12/optimizer/*"))) == 2
    if not fsdp:
        assert_loads_in_place(tmp_path, lora)


def test_a_run_that_stock_began_goes_on_over_its_checkpoints(tmp_path):
    (stock := make(Trainer, tmp_path, save_total_limit=4)).train()
    expected = outcome(stock)
    ours = make(CkptdTrainer, tmp_path, save_total_limit=4)
    ours.train(resume_from_checkpoint=str(tmp_path / "checkpoint-8"))
    assert_same(outcome(ours), expected)
    assert "optimizer" in read(tmp_path / "checkpoint-12")
    assert not {"optimizer.pt", "model.safetensors"} & set(os.listdir(tmp_path / "checkpoint-12"))


def test_only_the_model_with_its_tokenizer_and_what_a_callback_adds(tmp_path, caplog):
    class Subclass(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.is_subclass = True

    class Mixed(CkptdMixin, Subclass):
        pass

    class Note(TrainerCallback):
        def on_save(self, args, state, control, **_):
            Path(args.output_dir, f"checkpoint-{state.global_step}/note.txt").write_text("mine")

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    trainer = make(
        Mixed, tmp_path, callbacks=[Note()], processor=tokenizer, save_only_model=True, max_steps=4
    )
    trainer.train()
    assert trainer.is_subclass
    for step in (2, 4):
        folder = tmp_path / f"checkpoint-{step}"
        assert list(read(folder)) == ["model"]
        assert json.loads((folder / "trainer_state.json").read_text())["global_step"] == step
        assert len(AutoTokenizer.from_pretrained(folder)) == 50257
        assert (folder / "note.txt").read_text() == "mine"
    (tmp_path / "checkpoint-6").mkdir()  # As a crash during its save would leave it.
    make(CkptdTrainer, tmp_path, max_steps=5).train(resume_from_checkpoint=True)
    assert "the optimizer starts afresh" in caplog.text


def test_what_is_not_supported_is_refused(tmp_path):
    class OnDeepSpeed(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.is_deepspeed_enabled = True

    with pytest.raises(CheckpointError, match="does not support DeepSpeed"):
        make(type("Mixed", (CkptdMixin, OnDeepSpeed), {}), tmp_path)
    with pytest.raises(TypeError, match="CkptdMixin first"):
        type("Wrong", (Trainer, CkptdMixin), {})
    with pytest.raises(CheckpointError, match="all nodes share"):
        make(CkptdTrainer, tmp_path, save_on_each_node=True)
