"""Reading config.json, and refusing by name what it asks for that is not built."""

import json
from pathlib import Path
from typing import Any

from braid.config import ConfigError
from braid.ops.tensors import BLOCK

Fields = dict[str, Any]

# Fields that change the maths in a way that is not built, with what to call it.
UNSUPPORTED = {
    "alibi": "ALiBi",
    "use_alibi": "ALiBi",
    "blocksparse_block_size": "block-sparse attention",
    "block_sparse": "block-sparse attention",
    "use_sliding_window": "sliding-window attention",
    "mlp_bias": "a bias in the MLP",
}
FORMATS: dict[str, tuple[object, ...]] = {
    "quant_method": ("fp8", "modelopt"),
    "quant_algo": ("NVFP4", "FP8", "MIXED_PRECISION"),
    "weight_block_size": ([BLOCK, BLOCK],),
}


def read_fields(folder: Path) -> Fields:
    """The language model's fields, which a multimodal checkpoint nests."""
    if not (folder / "config.json").exists() and any(folder.glob("*.gguf")):
        raise ConfigError(f"{folder} holds GGUF weights, which are not supported")
    outer = read_json(folder / "config.json")
    fields = outer | (outer.get("text_config") or {})
    fields |= {name: outer[name] for name in ("model_type", "tie_word_embeddings") if name in outer}
    for field, feature in UNSUPPORTED.items():
        if fields.get(field):
            raise ConfigError(f"config.json asks for {feature} ('{field}'), which is not supported")
    if fields.get("position_embedding_type") == "alibi":
        raise ConfigError("config.json asks for ALiBi ('position_embedding_type'), which is not supported")
    require(fields, hidden_act="silu")
    _check_quantization("config.json", fields.get("quantization_config") or {})
    if (modelopt := folder / "hf_quant_config.json").exists():  # Some exports declare their format only here.
        _check_quantization(modelopt.name, read_json(modelopt).get("quantization") or {})
    return fields


def read_json(path: Path) -> Fields:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(fields, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return fields


def require(fields: Fields, **supported: object) -> None:
    """Each of these fields must be absent or have this value."""
    for name, value in supported.items():
        if fields.get(name) not in (None, value):
            raise ConfigError(f"config.json has {name} {fields[name]!r}, and only {value!r} is supported")


def _check_quantization(file: str, declared: Fields) -> None:
    """Only for a quick refusal: each module's format is decided later, from its stored tensors."""
    for name, values in FORMATS.items():
        if declared.get(name) not in (None, *values):
            choices = ", ".join(map(repr, values))
            raise ConfigError(f"{file} has {name} {declared[name]!r}, which is not supported; use one of {choices}")
