"""Every integration can prepare its first save, and takes the options that matter on a GPU."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from transformers import TrainerCallback

import test_lightning
import test_torchtitan
import test_trainer
from ckptd_client import fence, read
from ckptd_client.integrations import dcp
from ckptd_client.integrations.lightning import PrepareCheckpoints
from ckptd_client.integrations.transformers import CkptdTrainer
from support.daemons import segments
from support.gpus import count, counting_state, hold_background, simulated, values_in
from support.worlds import run_ranks


def assert_prepared(after_each_step, first_save, more=0):
    """The buffers of the first save were there a step earlier, and none at the start."""
    start, before, after = (after_each_step[n] for n in (0, first_save - 2, first_save))
    assert before.keys() - start.keys()
    assert before.keys() <= after.keys()
    assert len(after) == len(before) + more


def test_the_trainer_prepares_by_itself(tmp_path):
    seen = []

    class Watch(TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(segments())

    test_trainer.make(CkptdTrainer, tmp_path, callbacks=[Watch()], save_steps=6).train()
    assert_prepared(seen, first_save=6)


def _lightning(rank, folder, layout):
    seen = []
    watch = LambdaCallback(on_train_batch_start=lambda *_: seen.append(segments()))
    callbacks = [watch, PrepareCheckpoints()]
    saving = {"monitor": None, "save_top_k": 1, "save_last": False, "every_n_train_steps": 6}
    test_lightning._as_under_torchrun(rank)
    trainer = test_lightning.trainer_for(folder, True, layout, 4, callbacks, **saving)
    trainer.fit(test_lightning.Model())
    if rank == 0 or layout == "sharded":
        # Rank 0 also saves the scalars that callbacks keep.
        assert_prepared(seen, first_save=6, more=int(rank == 0))


@pytest.mark.parametrize("layout", ["ddp", "sharded"])
def test_lightning_callback(tmp_path, layout):
    run_ranks(2, _lightning, tmp_path, layout)


def _torchtitan(rank, folder):
    from ckptd_client.integrations.torchtitan import CkptdCheckpointManager as Manager

    seen, waited, save = [], [], Manager.save

    def watched(manager, *args, **kwargs):
        if save(manager, *args, **kwargs):
            manager.save_future.result()
            waited.append(manager.save_future)
        seen.append(segments())

    Manager.save = watched
    settings = {"interval": 6, "overlap": True, "max_device_bytes": 0}
    test_torchtitan._train(rank, folder, True, 7, 0, settings)
    assert_prepared(seen, first_save=6)
    return len(waited)


def test_torchtitan_manager(tmp_path):
    assert run_ranks(2, _torchtitan, tmp_path) == [1, 1]


def as_state_dicts(state):
    return {name: each.state_dict() for name, each in state.items()}


def through_dcp():
    return (
        dcp,
        lambda state, path: dcp.prepare(as_state_dicts(state), checkpoint_id=path),
        lambda state, path: dcp.async_save(as_state_dicts(state), checkpoint_id=path),
    )


def through_megatron():
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    from ckptd_client.integrations import megatron

    def sharded(state):
        moments = [each["moment"] for each in state["optimizer"].state.values()]
        tensors = enumerate([*state["model"].state_dict().values(), *moments])
        return {str(n): ShardedTensor.from_rank_offsets(str(n), tensor) for n, tensor in tensors}

    return (
        megatron,
        lambda state, path: megatron.prepare(sharded(state), path),
        lambda state, path: megatron.save(sharded(state), path, async_sharded_save=True),
    )


def _functions(rank, root, through):
    module, prepare, save = through()
    state = counting_state("cpu", steps=1)
    with pytest.raises(ValueError, match="cannot take the option 'keep_last'"):
        module.configure(keep_last=1)
    module.configure(overlap=True)
    prepare(state, root / "step-1")
    prepared = segments()
    may_go = hold_background(pytest.MonkeyPatch())
    saving = save(state, root / "step-1")
    assert not saving.staged.done()
    may_go.set()
    fence()
    count(state)
    saved = flatten_dict(read(saving.result()))
    assert segments() == prepared != {}
    return {v for t in saved if isinstance(t, torch.Tensor) for v in t.unique().tolist()}


def flatten_dict(value):
    if isinstance(value, dict):
        return [leaf for child in value.values() for leaf in flatten_dict(child)]
    return [value]


@pytest.mark.parametrize("through", [through_dcp, through_megatron])
def test_functions_take_options_and_prepare(root, through):
    assert run_ranks(1, _functions, root, through) == [{1}]


@simulated
def test_the_first_save_of_an_integration_gets_scratch(sim, root):
    state = counting_state(steps=3)
    before = torch.cuda.memory_allocated()
    dcp.save(as_state_dicts(state), checkpoint_id=root / "step-3")
    assert torch.cuda.max_memory_allocated() > 1.9 * before
    assert values_in(read(root / "step-3")) == {3}
