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
from braid.model.formats import Format
from braid.model.loader import Loader, Matrix
from braid.model.spec import Spec
from braid.model.transformer import Transformer
from braid.ops.table import Ops

# Publishers' lists of what they left unquantised often omit these.
NEVER_QUANTIZED = r".*(embed_tokens|lm_head|\.gate|_gate|eh_proj|\.fc|weights_proj|in_proj_[ab])$"


def assumed_checkpoint(folder: Path, spec: Spec) -> Checkpoint:
    loader = _Assumer(folder)
    Transformer(BuildContext(spec, Ops(), Group(), Group(), loader), drafting=True)
    return Checkpoint(loader.checkpoint)


class _Hopeful(Checkpoint):
    """Where only the tensors could say whether a layer has an indexer, it does: that takes the most memory."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or str(name).endswith(".indexer.wk.weight")


class _Assumer(Loader):
    """Enters whatever the model asks for in an empty checkpoint, in the format that the config declares."""

    def __init__(self, folder: Path) -> None:
        super().__init__(_Hopeful(), torch.bfloat16, torch.device("meta"), lambda _: None)
        declared = read_fields(folder).get("quantization_config") or {}
        if (modelopt := folder / "hf_quant_config.json").exists():
            declared |= read_object(modelopt, "quantization")
        self._dtype = "U8" if declared.get("quant_algo") == "NVFP4" else "F8_E4M3" if declared else "BF16"
        lists = (declared.get(key) or () for key in ("modules_to_not_convert", "ignore", "exclude_modules"))
        names = {str(name).replace(".language_model.", ".") for names in lists for name in names}
        # compressed-tensors marks a regular expression with "re:".
        patterns = (name.removeprefix("re:") if name.startswith("re:") else translate(name) for name in names)
        try:
            self._spared = re.compile("|".join([NEVER_QUANTIZED, *patterns]))
        except re.error as error:
            raise ConfigError(f"config.json's list of unquantised modules has a bad pattern: {error}") from None
        self._by_channel = any(scheme.get("strategy") == "channel" for scheme in weight_schemes(declared))

    def format(self, matrix: Matrix) -> Format:
        if f"{matrix.name}.weight" not in self.checkpoint.keys():  # noqa: SIM118 (past `_Hopeful`)
            dtype = "BF16" if self._spared.match(matrix.name) else self._dtype
            rows, columns = matrix.shape
            self.checkpoint[f"{matrix.name}.weight"] = Stored(dtype, (rows, columns // 2 if dtype == "U8" else columns))
            if dtype == "F8_E4M3" and self._by_channel:
                self.checkpoint[f"{matrix.name}.weight_scale"] = Stored("BF16", (rows, 1))
        return super().format(matrix)

    def _claim_matrix(self, matrix: Matrix) -> None:
        self.format(matrix)
        super()._claim_matrix(matrix)

    def _claim(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        self.checkpoint.setdefault(name, Stored(dtypes[0], shape))
