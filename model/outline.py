"""The names, dtypes and shapes of a checkpoint's tensors, as its config alone implies them."""

import re
from fnmatch import translate
from pathlib import Path

import torch

from braid.comm.group import Group
from braid.config import ConfigError
from braid.model.checkpoint import Checkpoint, Stored
from braid.model.context import BuildContext
from braid.model.fields import read_fields, read_object, weight_schemes
from braid.model.loader import Loader
from braid.model.spec import Spec
from braid.model.transformer import Transformer
from braid.ops.table import Ops

# Publishers' lists of what they left unquantised often omit these.
NEVER_QUANTIZED = r".*(embed_tokens|lm_head|\.gate|_gate|eh_proj|\.fc|weights_proj|in_proj_[ab])$"


def assumed_checkpoint(folder: Path, spec: Spec) -> Checkpoint:
    """What the model declares, in the format that the config names."""
    checkpoint = _Declared(folder)
    loader = Loader(checkpoint, torch.bfloat16, torch.device("meta"))
    Transformer(BuildContext(spec, Ops(), Group(), Group(), loader), drafting=True)
    return Checkpoint(checkpoint)


class _Declared(Checkpoint):
    """It starts empty, and gains each tensor as it is declared."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        quantization = read_fields(folder).get("quantization_config") or {}
        if (modelopt := folder / "hf_quant_config.json").exists():
            quantization |= read_object(modelopt, "quantization")
        self._dtype = "BF16"
        if quantization:
            self._dtype = "U8" if quantization.get("quant_algo") == "NVFP4" else "F8_E4M3"
        lists = (quantization.get(key) or () for key in ("modules_to_not_convert", "ignore", "exclude_modules"))
        names = {str(name).replace(".language_model.", ".") for names in lists for name in names}
        # compressed-tensors marks a regular expression with "re:".
        patterns = (name.removeprefix("re:") if name.startswith("re:") else translate(name) for name in names)
        try:
            self._unquantized = re.compile("|".join([NEVER_QUANTIZED, *patterns]))
        except re.error as error:
            raise ConfigError(f"config.json's list of unquantised modules has a bad pattern: {error}") from None
        self._by_channel = any(scheme.get("strategy") == "channel" for scheme in weight_schemes(quantization))

    def __contains__(self, name: object) -> bool:
        """Where only the tensors could say whether a layer has an indexer, it does: that takes the most memory."""
        return super().__contains__(name) or str(name).endswith(".indexer.wk.weight")

    def declare(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        self.setdefault(name, Stored(dtypes[0], shape))

    def declare_matrix(self, module: str, shape: tuple[int, int]) -> None:
        if self.get(f"{module}.weight") is None:
            dtype = "BF16" if self._unquantized.match(module.replace(".language_model.", ".")) else self._dtype
            rows, columns = shape
            self[f"{module}.weight"] = Stored(dtype, (rows, columns // 2 if dtype == "U8" else columns))
            if dtype == "F8_E4M3" and self._by_channel:
                self[f"{module}.weight_scale"] = Stored("BF16", (rows, 1))
