"""What a checkpoint's small files say about its text."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from braid.config import Config, ConfigError
from braid.files import read_json_object, read_saved_text

BUILT_IN = Path(__file__).parent / "templates"  # By `model_type`, for checkpoints that ship no template.


def read_json(folder: Path, name: str) -> dict[str, Any]:
    """Empty if the checkpoint lacks the file."""
    file = folder / f"{name}.json"
    return read_json_object(file) if file.exists() else {}


def read_tokenizer(folder: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:
        raise ConfigError(f"cannot use tokenizer.json of '{folder}': {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def special_tokens(folder: Path) -> dict[str, str]:
    """Spellings, under names such as `eos_token`."""
    settings = read_json(folder, "tokenizer_config")
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def end_tokens(folder: Path, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Every token that any of its files says ends the model's turn."""
    model = read_json(folder, "config")
    parts = (model, model.get("text_config") or {}, read_json(folder, "generation_config"))
    ends = [part.get("eos_token_id") for part in parts]
    if tokenizer and (spelling := special_tokens(folder).get("eos_token")):
        ends.append(tokenizer.token_to_id(spelling))
    tokens = [token for end in ends for token in (end if isinstance(end, list) else [end]) if token is not None]
    if wrong := [token for token in tokens if type(token) is not int]:
        raise ConfigError(f"eos_token_id in config.json or generation_config.json must be integers, not {wrong[0]!r}")
    return tuple(sorted(set(tokens)))


def template_source(config: Config, folder: Path) -> str | None:
    file = Path(config.chat_template).expanduser() if config.chat_template else folder / "chat_template.jinja"
    if config.chat_template or file.exists():
        try:
            text = read_saved_text(file)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read chat_template '{file}': {error}") from error
        if config.chat_template and not text.strip():
            raise ConfigError(f"chat_template '{file}' is empty")
        return text
    source = read_json(folder, "tokenizer_config").get("chat_template")
    if isinstance(source, list):
        return next((entry["template"] for entry in source if entry["name"] == "default"), None)
    family = read_json(folder, "config").get("model_type")
    return source or next((file.read_text("utf-8") for file in BUILT_IN.iterdir() if file.stem == family), None)
