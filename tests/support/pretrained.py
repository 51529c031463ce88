"""Small Hugging Face models that need no download."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

TOKENS = torch.arange(12).view(2, 6)


def tiny_gpt(seed=0, **config):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 33, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **config))


def with_lora(base, trained=True, **options):
    settings = {"r": 2, "lora_alpha": 8, "target_modules": ["c_attn"], "fan_in_fan_out": True}
    model = get_peft_model(base, LoraConfig(**settings | options))
    for parameter in model.parameters():
        if trained and parameter.requires_grad:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits
