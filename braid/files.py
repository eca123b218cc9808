"""The files that settings name: text as people save it, and a checkpoint's folder."""

import codecs
import errno
import json
import re
from pathlib import Path
from typing import Any

from braid.config import Config, ConfigError

LINE_END = re.compile(r"\r\n?|\n")


def read_saved_text(path: Path, *, maybe_cut: bool = False) -> str:
    """A file as any editor saves it: with or without a byte-order mark, with any line ends. Raises only OSError.

    With `maybe_cut`, a part of a character at its end is dropped.
    """
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        return LINE_END.sub("\n", codecs.getincrementaldecoder(encoding)().decode(data, final=not maybe_cut))
    except UnicodeDecodeError as error:
        line = len(LINE_END.split(error.object[: error.start].decode(encoding, "replace")))
        raise OSError(errno.EILSEQ, f"line {line} is not UTF-8 text") from None


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(fields, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return fields


def checkpoint_folder(config: Config, *, weights: bool) -> Path:
    """The folder that holds the model on this node, downloaded first if `model` is a Hugging Face id."""
    folder = Path(config.model).expanduser()
    if folder.is_dir():
        return folder
    if folder.is_file():
        raise ConfigError(f"model '{config.model}' is a file; give the folder that holds config.json")
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.jinja", "*.txt", "*.model", *(["*.safetensors"] if weights else [])]
    try:
        return Path(
            snapshot_download(config.model, revision=config.revision, allow_patterns=wanted, ignore_patterns="*/*")
        )
    except Exception as error:
        raise ConfigError(
            f"model '{config.model}' is not a folder, and revision '{config.revision}' of it "
            f"could not be fetched from Hugging Face: {error}"
        ) from error
