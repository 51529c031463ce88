"""From a checkpoint to a folder that Transformers or PEFT loads."""

import json
import os

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import (
    AutoPeftModel,
    AutoPeftModelForCausalLM,
    IA3Config,
    PeftModel,
    PromptEncoderConfig,
    PromptTuningConfig,
    get_peft_model,
)
from safetensors import safe_open
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    ViTConfig,
    ViTForImageClassification,
    WhisperFeatureExtractor,
)

from ckptd_client import (
    Adapter,
    CheckpointError,
    Client,
    MismatchError,
    SaveError,
    checkpoints,
    convert,
    diff,
    load,
    read,
)
from support.pretrained import TOKENS, logits, tiny_gpt, with_lora
from support.states import assert_same, save
from support.worlds import run_ranks

DISTILGPT2 = "distilbert/distilgpt2"
pytestmark = pytest.mark.filterwarnings("error:Found missing adapter keys")


def pretrained(folder, kind=AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def names_in(path):
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}
        return set(file.keys())


def _fine_tune(rank, root, lora):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    blocks = model.transformer.h
    model = with_lora(model, trained=False, task_type="CAUSAL_LM") if lora else model
    for module in (*blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for _ in range(2):
        model(input_ids=TOKENS + rank, labels=TOKENS + rank).loss.backward()
        optimizer.step()
    state = {"model": Adapter(model) if lora else model, "optimizer": optimizer}
    state["tokenizer"] = AutoTokenizer.from_pretrained(DISTILGPT2)
    with Client(root) as client:
        client.save_async(2, state)
        client.resume(state)
    return logits(model)


@pytest.mark.parametrize("lora", [False, True])
def test_distilgpt2_tuned_under_fsdp2_exports_with_the_same_logits(root, tmp_path, lora):
    untuned = logits(AutoModelForCausalLM.from_pretrained(DISTILGPT2))
    expected, _ = run_ranks(2, _fine_tune, root, lora)
    dest = convert(root, tmp_path / "out", to="hf")
    model = AutoPeftModelForCausalLM.from_pretrained(dest) if lora else pretrained(dest)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As on the ranks, so that sums run in the same order.
    found = logits(model)
    torch.set_num_threads(threads)
    assert torch.equal(found, expected)
    assert not torch.allclose(expected, untuned, atol=1e-3)
    assert AutoTokenizer.from_pretrained(dest)("Hello")["input_ids"] == [15496]


def test_a_folder_from_the_hub_loads_strictly():
    expected = AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    fresh = AutoModelForCausalLM.from_config(expected.config)
    folder = snapshot_download(DISTILGPT2, allow_patterns=["config.json", "model.safetensors"])
    load(folder, {"model": fresh})
    assert_same(fresh.state_dict(), expected.state_dict())


def test_t5_round_trips_with_its_ties(root, tmp_path):
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    dest = convert(save(root, {"model": model}), tmp_path / "out", to="hf")
    model.save_pretrained(tmp_path / "stock")
    assert names_in(dest / "model.safetensors") == names_in(tmp_path / "stock/model.safetensors")
    found = pretrained(dest, AutoModelForSeq2SeqLM)
    assert found.lm_head.weight is found.shared.weight is found.decoder.embed_tokens.weight
    fresh = AutoModelForSeq2SeqLM.from_config(model.config)
    load(convert(dest, tmp_path / "back", to="ckptd"), {"model": fresh})
    for each in (found, fresh):
        assert_same(each.state_dict(), model.state_dict())
    assert not diff(root, dest)


@pytest.mark.parametrize("tied", [True, False])
def test_tied_and_untied_models(root, tmp_path, tied):
    model = tiny_gpt(tie_word_embeddings=tied)
    model.generation_config.max_new_tokens = 7
    save(root, {"model": torch.compile(model)})
    dest = convert(root, tmp_path / "out", to="hf")
    assert ("lm_head.weight" in names_in(dest / "model.safetensors")) != tied
    assert torch.equal(logits(found := pretrained(dest)), logits(model))
    assert found.generation_config.max_new_tokens == 7
    halved = pretrained(convert(root, tmp_path / "half", to="hf", dtype="bfloat16"))
    assert_same(halved.state_dict(), model.bfloat16().state_dict())


@pytest.mark.parametrize("untied_in", ["the model", "the config"])
def test_a_config_that_ties_unequal_tensors_is_an_error(root, tmp_path, untied_in):
    model = tiny_gpt(tie_word_embeddings=untied_in == "the model")
    model.lm_head.weight = nn.Parameter(torch.randn(33, 8))
    model.config.tie_word_embeddings = True
    with pytest.raises(CheckpointError, match=r"ties lm_head\.weight to .* but they differ"):
        convert(save(root, {"model": model}), tmp_path / "out", to="hf")
    model.config.tie_word_embeddings = False
    model.config.save_pretrained(tmp_path / "mended")
    dest = convert(root, tmp_path / "out", to="hf", config=tmp_path / "mended")
    assert torch.equal(logits(pretrained(dest)), logits(model))


def _save_stage(rank, root):
    layers = {f"layer{n}": nn.Linear(10, 10, bias=False) for n in range(3) if n % 2 == rank}
    save(root, {"model": nn.ModuleDict(layers)})


def test_stages_export_as_shards_and_a_later_export_leaves_none_behind(root, tmp_path):
    run_ranks(2, _save_stage, root)
    umask = os.umask(0o022)
    dest = convert(root, tmp_path / "out", to="hf", max_shard_size=400)
    index = json.loads((dest / "model.safetensors.index.json").read_text())
    homes = {name: path.name for path in dest.glob("*.safetensors") for name in names_in(path)}
    assert index == {"metadata": {"total_size": 1200}, "weight_map": homes}
    assert sorted(homes.values()) == [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    convert(save(root, {"model": nn.Linear(1, 1)}), dest, to="hf", overwrite=True)
    os.umask(umask)
    assert os.listdir(dest) == ["model.safetensors"]
    assert (dest / "model.safetensors").stat().st_mode & 0o777 == 0o644


def test_a_tokenizer_is_serialised_again_only_when_it_changes(root, monkeypatch, daemon):
    tokenizer, calls = AutoTokenizer.from_pretrained(DISTILGPT2), []
    original = type(tokenizer).save_pretrained
    monkeypatch.setattr(
        type(tokenizer), "save_pretrained", lambda *args: calls.append(original(*args))
    )
    with Client(root, socket=daemon.socket) as client:
        for step in range(4):
            if step == 2:
                client.wait()
                daemon.kill()
                daemon.start()
            if step == 3:
                tokenizer.add_tokens(["<new>"])
            client.save_async(step, {"tokenizer": tokenizer, "x": 1})
    assert len(calls) == 2
    sizes = [len(AutoTokenizer.from_pretrained(c.path / "tokenizer")) for c in checkpoints(root)]
    assert sizes == [50257] * 3 + [50258]


@pytest.fixture
def base(tmp_path):
    tiny_gpt().save_pretrained(tmp_path / "base")
    return lambda: AutoModelForCausalLM.from_pretrained(tmp_path / "base")


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["ln_f"], "use_dora": True, "bias": "lora_only"}]
)
def test_an_adapter_exports_as_peft_would(root, tmp_path, base, whole, options):
    model = with_lora(base(), **options)
    save(root, {"model": model if whole else Adapter(model)})
    assert any("wte" in name for name in read(root)["model"]) == whole
    dest = convert(root, tmp_path / "out", to="hf")
    model.save_pretrained(tmp_path / "stock")
    assert not diff(tmp_path / "stock", dest)
    assert not diff(tmp_path / "stock", root)
    for found in (PeftModel.from_pretrained(base(), dest), AutoPeftModel.from_pretrained(dest)):
        assert torch.equal(logits(found), logits(model))
    assert not torch.equal(logits(base()), logits(model))
    load(tmp_path / "stock", {"model": Adapter(fresh := with_lora(base(), False, **options))})
    assert torch.equal(logits(fresh), logits(model))


@pytest.mark.parametrize(
    "config",
    [
        IA3Config(target_modules=["c_attn"], feedforward_modules=[], fan_in_fan_out=True),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
)
def test_other_kinds_of_adapter(root, tmp_path, base, config):
    model = get_peft_model(base(), config)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * torch.rand_like(parameter)
    dest = convert(save(root, {"model": Adapter(model)}), tmp_path / "out", to="hf")
    assert torch.equal(logits(PeftModel.from_pretrained(base(), dest)), logits(model))


def test_an_adapter_that_peft_must_compute_resumes_but_does_not_export(root, tmp_path, base):
    config = PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, fresh = (get_peft_model(base(), config) for _ in range(2))
    load(save(root, {"model": Adapter(model)}), {"model": Adapter(fresh)})
    assert torch.equal(logits(fresh), logits(model))
    with pytest.raises(CheckpointError, match="call save_pretrained"):
        convert(root, tmp_path / "out", to="hf")


def test_an_adapter_brings_all_that_differs_from_its_base(root, tmp_path, base):
    def make(seed):
        torch.manual_seed(seed)
        (grown := base()).resize_token_embeddings(40, mean_resizing=False)
        (model := with_lora(grown)).base_model.model.transformer.ln_f.requires_grad_()
        model.base_model.model.transformer.ln_f.weight.data.normal_()
        return model

    model, fresh = make(1), make(2)
    load(save(root, {"model": Adapter(model)}), {"model": Adapter(fresh)})
    (grown := base()).resize_token_embeddings(40, mean_resizing=False)
    exported = PeftModel.from_pretrained(grown, convert(root, tmp_path / "out", to="hf"))
    assert torch.equal(logits(fresh), logits(model))
    assert torch.equal(logits(exported), logits(model))


def test_an_adapter_resumes_only_onto_its_own_base(root, base):
    save(root, {"model": Adapter(with_lora(base()))})
    load(root, {"model": Adapter(with_lora(base().bfloat16()))})
    for other, cause in [
        (with_lora(tiny_gpt(1)), "another base model"),
        (with_lora(base(), lora_alpha=16), "lora_alpha is 16 here, and 8 as saved"),
    ]:
        before = logits(other)
        with pytest.raises(MismatchError, match=cause):
            load(root, {"model": Adapter(other)})
        assert torch.equal(logits(other), before)
    with pytest.raises(TypeError, match="takes a PEFT model"):
        Adapter(base())


def test_lora_weights_with_no_known_alpha_are_an_error(root, tmp_path, base):
    model = with_lora(base())
    with pytest.raises(CheckpointError, match="lora_alpha"):
        convert(save(root, {"model": model.state_dict()}), tmp_path / "out", to="hf")
    model.peft_config["default"].save_pretrained(tmp_path / "settings")
    dest = convert(root, tmp_path / "out", to="hf", config=tmp_path / "settings")
    assert torch.equal(logits(PeftModel.from_pretrained(base(), dest)), logits(model))


@pytest.mark.parametrize("options", [{}, {"name": "last", "overwrite": True}])
def test_an_export_after_the_commit_is_safe_from_deletion(root, tmp_path, options):
    first = tiny_gpt()
    with Client(root, keep_last=None if options else 1) as client:
        saved = client.save_async(1, {"model": first}, export_hf=tmp_path / "out", **options)
        client.save_async(2, {"model": tiny_gpt(2)}, **options).result()
        assert not saved.exported.done()
        client.wait()
        assert torch.equal(logits(pretrained(saved.exported.result(0))), logits(first))
    assert [checkpoint.step for checkpoint in checkpoints(root)] == [2]
    assert not [*root.glob(".ckptd/holds/*"), *root.glob(".ckptd/doomed/*")]


def test_a_failed_export_is_raised_once_and_costs_no_checkpoint(root, tmp_path):
    (tmp_path / "taken").write_text("mine")
    with Client(root) as client:
        client.save_async(1, {"model": tiny_gpt()}, export_hf=tmp_path / "taken")
        with pytest.raises(SaveError, match=r"Step 1 was saved, but .* already exists"):
            client.wait()
    assert (len(checkpoints(root)), (tmp_path / "taken").read_text()) == (1, "mine")


def test_a_model_whose_files_have_other_names_than_its_modules(root, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    model, fresh = (ViTForImageClassification(ViTConfig(**sizes)) for _ in range(2))
    model.save_pretrained(stock := tmp_path / "stock")
    load(stock, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())
    extractor = WhisperFeatureExtractor()
    save(root, state := {"model": model, "processor": extractor})
    extractor.sampling_rate = 8000
    dest = convert(save(root, state, 2), tmp_path / "out", to="hf")
    assert names_in(dest / "model.safetensors") == names_in(stock / "model.safetensors")
    assert WhisperFeatureExtractor.from_pretrained(dest).sampling_rate == 8000
    assert not diff(root, stock)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pefts_own_file_may_hold_embeddings(tmp_path, base):
    model, fresh = (
        with_lora(base(), target_modules=["wte"], fan_in_fan_out=False) for _ in range(2)
    )
    model.get_input_embeddings().weight.data += 1
    model.save_pretrained(tmp_path / "stock", save_embedding_layers=True)
    load(tmp_path / "stock", {"model": Adapter(fresh)})
    assert torch.equal(logits(fresh), logits(model))


def test_what_would_change_a_peft_models_outputs_is_refused(root, tmp_path, base):
    (merged := with_lora(base())).merge_adapter()
    with pytest.raises(MismatchError, match="merged on one side"):
        load(save(root, {"model": merged}), {"model": with_lora(base())})

    def grown(seed):
        model = tiny_gpt()
        torch.manual_seed(seed)
        model.resize_token_embeddings(40, mean_resizing=False)
        return Adapter(with_lora(model))

    with pytest.raises(MismatchError, match="another base model"):
        load(save(root, {"model": grown(1)}), {"model": grown(2)})
    (biased := with_lora(base(), bias="all")).peft_config["default"].save_pretrained(tmp_path / "c")
    torch.save(biased.state_dict(), tmp_path / "whole.pt")
    with pytest.raises(CheckpointError, match="Only PEFT knows"):
        convert(tmp_path / "whole.pt", tmp_path / "out", to="hf", config=tmp_path / "c")
