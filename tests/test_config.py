import re
from pathlib import Path

import pytest
from pydantic import ValidationError

import braid
from braid.config import Config, ConfigError
from braid.files import read_saved_text
from braid.placement.bundles import choose_device


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    (file := tmp_path / "file").write_bytes(f"é{end}b{end}".encode(encoding))
    assert read_saved_text(file) == "é\nb\n"


def test_text_in_another_encoding_is_refused(tmp_path):
    for text, line in ("é\n", 1), ("a\r\nb\rcafé", 3):
        (file := tmp_path / "file").write_bytes(text.encode("latin-1"))
        with pytest.raises(OSError, match=f"line {line} is not UTF-8"):
            read_saved_text(file)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_paralel_size": 2}, "tensor_paralel_size"),
        ({"tensor_parallel_size": 4, "decode_context_parallel_size": 3}, "must divide tensor_parallel_size"),
        ({"num_speculative_tokens": 8}, "num_speculative_tokens"),
        ({"num_speculative_tokens": True}, "num_speculative_tokens\n.*not a switch"),
        ({"kv_offload_gb": True}, "kv_offload_gb\n.*not a switch"),
        ({"autoscaling": {"max_replicas": True}}, "max_replicas\n.*not a switch"),
        ({"device": "cpu", "communication_backend": "nccl"}, "needs GPUs"),
        ({"autoscaling": {"min_replicas": 2}}, "exceeds max_replicas"),
        ({"api_key_file": ""}, "api_key_file"),  # As an unset variable leaves it. The server would need no key.
        ({"api_key_file": None}, "api_key_file\n.*it is blank"),
        ({"quantization": "fp8", "quantized_modules": ""}, "quantized_modules"),
    ],
)
def test_impossible_settings_are_refused_by_name(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        Config(model="m", **settings)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_seqs": 2}, "max_seqs: Extra inputs"),
        ({"autoscaling": {"max_replicas": 0}}, "autoscaling: max_replicas: Input should be greater"),
        ({"num_speculative_tokens": "some"}, "num_speculative_tokens: Input should be a valid integer"),
        ({"api_key": "hunter2"}, "api_key is refused.* set api_key_file"),
    ],
)
def test_the_offline_engine_refuses_with_a_config_error_that_repeats_no_value(settings, cause):
    with pytest.raises(ConfigError, match=f"^{cause}") as refusal:
        braid.Engine("m", **settings)
    assert "hunter2" not in str(refusal.value)


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    assert Config.model_fields.keys() <= set(re.findall(r"`(\w+)`", manual))


def test_a_cluster_without_gpus_refuses_a_named_backend_as_any_other_bad_setting():
    with pytest.raises(ConfigError, match=r"^communication_backend 'nccl' needs GPUs"):
        choose_device(Config(model="m", communication_backend="nccl"), [{"CPU": 4}])
