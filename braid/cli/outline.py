"""A checkpoint's names, dtypes and shapes without its weights: from its headers, or else from its config."""

import re
from contextlib import suppress
from fnmatch import translate
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import get_safetensors_metadata

from braid.comm.group import Group
from braid.config import Config
from braid.files import checkpoint_folder
from braid.model.checkpoint import Checkpoint, Stored
from braid.model.context import BuildContext
from braid.model.families import read_spec
from braid.model.fields import read_fields, read_object
from braid.model.formats import Format
from braid.model.loader import Loader, Matrix
from braid.model.outline import assumed_checkpoint
from braid.model.spec import Spec
from braid.model.transformer import Transformer
from braid.ops.table import Ops
from braid.workers.startup import META

CONFIG_ALONE = "the config alone"


class Outline(NamedTuple):
    spec: Spec
    checkpoint: Checkpoint
    source: str


def read_outline(config: Config) -> Outline:
    folder = checkpoint_folder(config, weights=False)
    spec = read_spec(folder, config.hf_overrides)
    if Path(config.model).expanduser().is_dir():
        if any(folder.glob("*.safetensors")):
            headers = {name: Stored(*stored[:2]) for name, stored in Checkpoint.open(folder).items()}
            return Outline(spec, Checkpoint(headers), "tensor headers")
    else:
        with suppress(Exception):  # The hub is out of reach, or holds no safetensors.
            checkpoint, files = Checkpoint(), get_safetensors_metadata(config.model, revision=config.revision)
            for name, file in files.weight_map.items():
                tensor = files.files_metadata[file].tensors[name]
                checkpoint.add(name, Stored(tensor.dtype, tuple(tensor.shape)))
            return Outline(spec, checkpoint, "tensor headers")
    return Outline(spec, assumed_checkpoint(folder, spec), CONFIG_ALONE)
