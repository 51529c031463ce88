"""Megatron-Core's GPTModel, on the CPU."""

from argparse import Namespace

import pytest
import torch

from ckptd_client import MismatchError, read
from support.states import assert_same
from support.worlds import run_ranks


def gpt(seed, split, words=32):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=split)
    torch.manual_seed(seed)  # Each rank makes the whole tensors from it, and keeps its parts.
    config = TransformerConfig(
        num_layers=2,
        hidden_size=8,
        num_attention_heads=2,
        gated_linear_unit=True,
        tensor_model_parallel_size=split,
        use_cpu_initialization=True,
    )
    return GPTModel(config, get_gpt_layer_local_spec(), words, max_sequence_length=4)


def _save(rank, path, split):
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject
    from megatron.core.transformer.enums import AttnBackend

    from ckptd_client.integrations import megatron

    state = {
        "model": gpt(0, split).sharded_state_dict(),
        "args": Namespace(backend=AttnBackend.local),
        "iteration": 7,
        "rng": ShardedObject("rng", [torch.full((2,), rank)], (2,), (rank,)),
        "local": LocalNonpersistentObject(object()),
    }
    assert megatron.save(state, path, async_sharded_save=True).result().step == 7


def _load(rank, path, split, words):
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject
    from megatron.core.transformer.enums import AttnBackend

    from ckptd_client.integrations import megatron

    model = gpt(1, split, words)
    wanted = {
        "rng": ShardedObject("rng", None, (2,), (1 - rank,)),
        "local": LocalNonpersistentObject(5),
    }
    found = megatron.load({"model": model.sharded_state_dict(), **wanted}, path)
    model.load_state_dict(found.pop("model"))
    common = {"args": Namespace(backend=AttnBackend.local), "iteration": 7}
    assert_same(found, {**common, "local": 5, "rng": [torch.full((2,), 1 - rank)]})
    return model.state_dict(), gpt(0, split).state_dict()


@pytest.mark.parametrize(("saved", "loaded"), [(2, 2), (2, 1), (1, 2)])
def test_a_checkpoint_loads_under_any_tensor_parallel_split(tmp_path, saved, loaded):
    run_ranks(2, _save, tmp_path / "ck", saved)
    for found, expected in run_ranks(2, _load, tmp_path / "ck", loaded, 32):
        assert_same(found, expected)
    assert read(tmp_path / "ck", items=["sharded"])["sharded"][
        "decoder.layers.mlp.linear_fc1.weight"
    ].shape == (2, 64, 8)


@pytest.mark.parametrize("words", [24, 80])
def test_a_vocabulary_may_be_padded_otherwise(tmp_path, words):
    run_ranks(2, _save, tmp_path / "ck", 1)
    name = "embedding.word_embeddings.weight"
    halves = [found[name] for found, _ in run_ranks(2, _load, tmp_path / "ck", 2, words)]
    saved = read(tmp_path / "ck", items=["sharded"])["sharded"][name]
    assert_same(torch.cat(halves), torch.cat([saved, torch.zeros(48, 8)])[:words])


def _load_strictly(rank, path):
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.validation import StrictHandling

    from ckptd_client.integrations import megatron

    def state(*keys):
        return {k: ShardedTensor.from_rank_offsets(k, torch.ones(2), (0, rank, 2)) for k in keys}

    megatron.save(state("both", "old"), path)
    assert set(megatron.load(state("both"), path)) == {"both"}
    for keys, mode in [(["both", "new"], "raise_unexpected"), (["both"], StrictHandling.RAISE_ALL)]:
        with pytest.raises(MismatchError):
            megatron.load(state(*keys), path, strict=mode)
    found, missing, unexpected = megatron.load(state("both", "new"), path, strict="return_all")
    assert (set(found), missing, unexpected) == ({"both"}, {"old"}, {"new"})


def test_strictness_is_megatrons(tmp_path):
    run_ranks(2, _load_strictly, tmp_path / "ck")
