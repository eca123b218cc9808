"""Small checkpoints, and transformers as the oracle for them."""

import functools
from pathlib import Path

import torch

from tests.make_checkpoint import write_checkpoint


def tiny_glm(folder, draftable=False):
    return write_checkpoint("tiny", Path(folder), draftable=draftable)


def tiny_gqa(folder, model_type, **fields):
    """Two KV heads, so that TP4 holds each twice. Every parameter is random: fresh norms would hide mistakes."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = dict(num_hidden_layers=2, hidden_size=96, intermediate_size=160, vocab_size=512, head_dim=32)
    heads = dict(num_attention_heads=8, num_key_value_heads=2, max_position_embeddings=4096)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | heads | fields))
    for parameter in model.parameters():
        parameter.data.normal_(*((1, 0.2) if parameter.dim() == 1 else (0, 1.5 / parameter.shape[1] ** 0.5)))
    model.save_pretrained(folder)
    return Path(folder)


@functools.lru_cache(maxsize=2)
def _oracle(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):  # transformers fixes these; the publisher does not.
            module.variance_epsilon = model.config.rms_norm_eps
    return model


@torch.no_grad()
def oracle_logprobs(folder, ids):
    """[len(ids), vocabulary]: row i is the distribution of the token after ids[i]."""
    return _oracle(str(folder))(torch.tensor([ids])).logits[0].log_softmax(-1)
