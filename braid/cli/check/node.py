"""Everything that `braid check` asks of this machine, for one application."""

import os
import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from braid.api.keys import Keys
from braid.api.prompt.processor import InputProcessor, generation_defaults
from braid.cli.check.exercise import check_rank
from braid.cli.footprint import Footprint
from braid.cli.outline import CONFIG_ALONE, Outline, read_outline
from braid.cli.ranks import on_ranks
from braid.comm.crossovers import read_table
from braid.comm.group import Group
from braid.comm.world import World, last_rank
from braid.config import Config, ConfigError
from braid.files import check_disk
from braid.model.checkpoint import Checkpoint
from braid.ops.table import Ops
from braid.placement.topology import read_card
from braid.workers.auto_dcp import RankCard
from braid.workers.host_memory import check_host_memory
from braid.workers.memory import GIB, MemoryPlan
from braid.workers.startup import META, plan_model, resolve_dcp

LIBRARIES = (
    "braid-serve", "ray", "torch", "triton", "cuda-bindings", "sgl-deep-gemm", "flashinfer-python", "nvidia-ml-py",
)  # fmt: skip


def libraries() -> dict[str, str]:
    versions = {"python": platform.python_version()} | dict.fromkeys(LIBRARIES, "not installed")
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    if torch.cuda.is_available():
        versions["nvcc"] = shutil.which("nvcc") or "not on PATH"
        versions |= {"CUDA": str(torch.version.cuda), "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
        with suppress(Exception):  # `cards` says why NVML cannot be asked.
            import pynvml

            pynvml.nvmlInit()
            versions["driver"] = pynvml.nvmlSystemGetDriverVersion()
    return versions


def cards() -> list[dict[str, Any]]:
    if not torch.cuda.is_available():  # torch may count cards that it cannot open. A rank then says why.
        return []
    found = [torch.cuda.get_device_properties(ordinal) for ordinal in range(torch.cuda.device_count())]
    read = [read_card(f"GPU-{each.uuid}", each.name, ordinal) for ordinal, each in enumerate(found)]
    return [
        {
            "gpu": card.ordinal,
            "name": card.name,
            "total_gib": round(each.total_memory / GIB, 2),
            "free_gib": round(card.free_bytes / GIB, 2),
            "nvlink_peers": [other.ordinal for other in read if other is not card and other.uuid in card.peers],
            "nvswitch": card.switched,
            "near_cores": len(card.cores & os.sched_getaffinity(0)),
            "nvml_error": card.unknown,
        }
        for card, each in zip(read, found, strict=True)
    ]


@dataclass
class CheckReport:
    steps: list[dict[str, Any]] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)
    comparisons: list[dict[str, Any]] = field(default_factory=list)

    def attempt(self, name: str, work: Callable[[], str]) -> bool:
        try:
            ok, detail = True, work()
        except (
            ConfigError,
            torch.multiprocessing.ProcessExitedException,
            torch.multiprocessing.ProcessRaisedException,
        ) as error:
            ok, detail = False, str(error)
        self.steps.append({"name": name, "ok": ok, "detail": detail})
        return ok


def check(config: Config, run: bool) -> CheckReport:
    """Without `run`, only what holds on any machine."""
    if config.device == "auto":
        gpus = torch.cuda.device_count() or config.communication_backend != "auto"
        config = config.model_copy(update={"device": "cuda" if gpus else "cpu"})
    report = CheckReport()
    outlines = list[Outline]()

    def checkpoint() -> str:
        nonlocal config
        generation_defaults({}, config.override_generation_config)
        outlines.append(outline := read_outline(config))
        if run and config.device == "cuda" and torch.cuda.is_available():
            rank_cards = [RankCard("local", _smallest_card_bytes())] * config.layout.world_size
            config = resolve_dcp(config, outline.spec, outline.checkpoint, rank_cards)
        weights = list[int]()
        world = last_rank(config.layout, torch.device(config.device))
        plan = plan_model(config, outline.spec, outline.checkpoint, world)
        block = plan.allocate(plan.build(META, weights.append).model, blocks=1)
        if config.device == "cpu" or config.kv_cache_tokens:  # Then the pool's size does not depend on a card.
            MemoryPlan(sum(weights), 0, block, None).fit(config, plan.sizes)
        source = outline.source + (", so NO TENSOR was checked" if outline.source == CONFIG_ALONE else "")
        return f"{sum(weights) / GIB:.2f} GiB of weights a rank with device: {config.device}, from {source}"

    if report.attempt("checkpoint", checkpoint) and run:
        report.attempt("files", partial(_files, config, outlines[0]))
        if config.device == "cuda" and config.dtype != "float32" and torch.cuda.is_available():
            report.attempt("memory", partial(_memory, config, outlines[0]))
        if config.kv_offload_gb not in (0, "auto"):
            report.attempt("host memory", partial(_host_memory, config))
        report.attempt("ops and routes", partial(_compare, config, outlines[0], report))
    return report


def _files(config: Config, outline: Outline) -> str:
    check_files(config)
    check_disk(config)
    if outline.source == CONFIG_ALONE and (model := Path(config.model).expanduser()).is_dir():
        Checkpoint.open(model)  # It says what the folder lacks. An id's weights are fetched at start-up.
    return "the tokenizer, the template, and every file and folder that the settings name can be used"


def check_files(config: Config) -> None:
    Keys(config, strict=True)  # Each raises for a file that it cannot use.
    InputProcessor(config)
    if config.communication_crossovers:
        read_table(config.communication_crossovers)
    for name in ("kernel_cache_dir", "profile_dir", "recording_dir"):
        if folder := getattr(config, name):
            path = Path(folder).expanduser().absolute()
            nearest = next(filter(os.path.lexists, (path, *path.parents)))
            if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
                raise ConfigError(f"{name} cannot be written: {nearest} is not a folder that this user may write in")


def _host_memory(config: Config) -> str:
    check_host_memory(config, World(torch.device("cpu"), Group()))
    return f"{config.kv_offload_gb:g} GiB is available for kv_offload_gb"


def _memory(config: Config, outline: Outline) -> str:
    """On the smallest card, as if nothing else ran there."""
    footprint = Footprint(config, outline)
    memory = footprint.memory(config, _smallest_card_bytes())
    pool = memory.describe(footprint.sizes, memory.fit(config, footprint.sizes).blocks)
    return f"with decode_context_parallel_size {config.layout.dcp}, an empty card has room for {pool}"


def _smallest_card_bytes() -> int:
    return min(torch.cuda.get_device_properties(ordinal).total_memory for ordinal in range(torch.cuda.device_count()))


def _compare(config: Config, outline: Outline, report: CheckReport) -> str:
    report.choices, findings = on_ranks(config, partial(check_rank, config, outline))
    for name, finding in findings.items():
        report.comparisons.append({"name": name, "ok": finding.error <= finding.limit, **vars(finding)})
    if wrong := [each["name"] for each in report.comparisons if not each["ok"]]:
        raise ConfigError(f"these differ from their references: {'; '.join(wrong)}")
    if Ops.reason in report.choices[0]:
        return f"a step of every size ran, but NO KERNEL was checked. {report.choices[0]}"
    return f"all {len(findings)} match their references"
