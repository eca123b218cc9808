"""The files that settings name: text as people save it, and a checkpoint's folder."""

import codecs
import errno
import hashlib
import json
import os
import re
import shutil
import threading
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from braid.config import Config, ConfigError

LINE_END = re.compile(r"\r\n?|\n")
LOCAL_REVISION = "weights:"  # Then a digest, which is to a folder what a commit is to a Hugging Face id.
SAMPLES = 8  # That digest reads so many evenly spaced samples of each shard.
SAMPLE_BYTES = 4096


def read_saved_text(path: Path, *, maybe_cut: bool = False, errors: str = "strict") -> str:
    """A file as any editor saves it: with or without a byte-order mark, with any line ends. Raises only OSError.

    With `maybe_cut`, a part of a character at its end is dropped. `errors` is as for `bytes.decode`.
    """
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        return LINE_END.sub("\n", codecs.getincrementaldecoder(encoding)(errors).decode(data, final=not maybe_cut))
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
    if weights:
        check_disk(config)
    try:
        return Path(_snapshot(config, weights=weights))
    except Exception as error:
        raise ConfigError(
            f"model '{config.model}' is not a folder, and revision '{config.revision}' of it "
            f"could not be fetched from Hugging Face: {error}"
        ) from error


def pin_revision(config: Config) -> Config:
    """With the commit that `revision` names now, so that a later push cannot give some processes other files.

    A local folder gets a digest of its weights instead.
    """
    if (folder := Path(config.model).expanduser()).is_dir():
        found = list[str | None]()
        reader = threading.Thread(target=lambda: found.append(_local_revision(folder)), daemon=True)
        reader.start()
        reader.join(config.startup_timeout_s)  # A dead disk never answers. The ranks' watchdog will then say so.
        return config.model_copy(update={"revision": found[0]}) if found and found[0] else config
    commit = checkpoint_folder(config, weights=False).name  # The cache names each snapshot after its commit.
    return config.model_copy(update={"revision": commit})


def check_revision(config: Config, folder: Path) -> None:
    """Refuses a folder whose weights are not those that `pin_revision` saw."""
    if config.revision.startswith(LOCAL_REVISION) and _local_revision(folder) != config.revision:
        raise ConfigError(
            f"the .safetensors files in {folder} are not those that the model was deployed with. Put those back, "
            "or deploy again with another `revision`, which for a folder can be any word"
        )


def _local_revision(folder: Path) -> str | None:
    """From samples of each shard, so that copies on other nodes agree. None if this node has no shards to read."""
    shards = sorted(folder.glob("*.safetensors"))
    digest = hashlib.sha256()
    try:
        for shard in shards:
            with shard.open("rb") as file:
                size = shard.stat().st_size
                digest.update(os.fsencode(f"{shard.name} {size}"))
                for sample in range(1, SAMPLES + 1):
                    end = size * sample // SAMPLES
                    file.seek(max(0, end - SAMPLE_BYTES))
                    digest.update(file.read(SAMPLE_BYTES))
    except OSError:  # Opening the checkpoint will name the shard.
        return None
    return LOCAL_REVISION + digest.hexdigest()[:16] if shards else None


def check_disk(config: Config) -> None:
    """Refuses a download of the weights that this node's Hugging Face cache has no room for."""
    if Path(config.model).expanduser().is_dir():
        return
    try:
        missing = [file for file in _snapshot(config, weights=True, dry_run=True) if file.will_download]
    except Exception:  # The download will say what is wrong, if the cache cannot do without the hub.
        return
    if not missing:
        return
    repository = Path(missing[0].local_path).parents[2]
    # Another rank may have begun, and may have finished some files since they were listed.
    needed = sum(file.file_size or 0 for file in missing if not Path(file.local_path).exists())
    for part in repository.glob("blobs/*.incomplete"):
        with suppress(FileNotFoundError):
            needed -= part.stat().st_blocks * 512
    free = shutil.disk_usage(next(filter(Path.exists, (repository, *repository.parents)))).free
    if needed > free:
        raise ConfigError(
            f"the download of model '{config.model}' needs {needed / 1e9:,.1f} GB, but the disk of {repository.parent} "
            f"has {free / 1e9:,.1f} GB free. Make room, or point HF_HOME at a larger disk"
        )


def _snapshot(config: Config, *, weights: bool, dry_run: bool = False) -> Any:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    wanted = ["*.json", "*.jinja", "*.txt", "*.model", *(["*.safetensors"] if weights else [])]
    with nullcontext() if weights and not dry_run else disable_progress_bars():  # Only weights take long.
        return snapshot_download(
            config.model, revision=config.revision, allow_patterns=wanted, ignore_patterns="*/*", dry_run=dry_run
        )
