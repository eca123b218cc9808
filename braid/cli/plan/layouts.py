"""Every way to lay a model out on some GPUs, and which to prefer."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import typer

from braid.cli.cards import GPUS, MEASURED, GpuSpec, find_card
from braid.cli.footprint import Footprint
from braid.cli.outline import Outline
from braid.config import Config, ConfigError
from braid.engine.scheduler import lookahead
from braid.workers.memory import choose_sizes

MOST_GPUS = 64  # Advice looks no further.
PROMPT_TOKENS = 10  # That an agent brings for each token that it gets.
ACCEPTANCE = 0.7  # The chance that a draft is accepted, once those before it are.


class Gpus(NamedTuple):
    number: int
    name: str

    @classmethod
    def parse(cls, text: str) -> "Gpus":
        found = re.fullmatch(r"\s*(?:([1-9]\d{0,3})\s*[X×*]\s*)?(\w+)\s*", text.upper())
        if not found or not find_card(name := found[2].replace("GIB", "GiB")):
            raise typer.BadParameter(
                f"--gpus is '{text}'; give a count and one of {', '.join(GPUS)}, as in 8xH200, "
                "or any other card's memory, as in 4x24GiB"
            )
        return cls(int(found[1] or 1), name)

    @property
    def card(self) -> GpuSpec:
        card = find_card(self.name)
        assert card is not None
        return card

    def __str__(self) -> str:
        return f"{self.number}x{self.name}"


@dataclass
class Layout:
    """Bytes are one rank's, and `kv_tokens` one replica's."""

    tensor_parallel_size: int
    decode_context_parallel_size: int
    kv_cache_dtype: str
    replicas: int
    weights_bytes: int = 0
    scratch_bytes: int = 0
    other_bytes: int = 0
    kv_bytes: int = 0
    kv_tokens: int = 0
    agents: int = 0  # How many of the asked context all replicas run at once, sharing no prefix.
    max_num_seqs: int | None = None  # Only where the default would be too few for the agents.
    floor_ms: float | None = None
    step_ms: float | None = None  # An estimate, like the next three.
    link_ms: float | None = None  # The part of a step that the links take.
    prefill_tokens_per_s: int | None = None  # Of one replica.
    ms_per_token: float | None = None  # For each agent, with its share of the prefills.
    fits: bool = False
    refusal: str | None = None  # Why the model cannot be split so.

    @property
    def settings(self) -> dict[str, Any]:
        settings = {
            "tensor_parallel_size": self.tensor_parallel_size,
            "decode_context_parallel_size": self.decode_context_parallel_size,
            "kv_cache_dtype": self.kv_cache_dtype,
        }
        return settings | ({"max_num_seqs": self.max_num_seqs} if self.max_num_seqs else {})


def best_layout(layouts: list[Layout]) -> Layout | None:
    """The fastest that fits. FP8 KV changes the answers a little, so a split takes it only if it needs the room."""
    finest: dict[tuple[int, int], Layout] = {}
    for layout in layouts:
        if layout.fits:
            finest.setdefault((layout.tensor_parallel_size, layout.decode_context_parallel_size), layout)
    return min(finest.values(), key=lambda layout: layout.ms_per_token or 0, default=None)


@dataclass
class LayoutSearch:
    """`settings` are the user's, and may pin any part of the layout."""

    settings: dict[str, Any]
    outline: Outline
    agents: int
    context: int
    progress: Callable[[str], None]
    estimates: bool = True  # Advice does without them, and is the quicker for it.
    _footprints: dict[int, Footprint] = field(default_factory=dict)

    def layouts(self, gpus: Gpus) -> list[Layout]:
        """By DCP size, then TP size, with the finer KV first."""
        counts = range(1, min(gpus.number, MOST_GPUS) + 1)
        sizes = [size for size in counts if gpus.number % size == 0 or size.bit_count() == 1]
        most = self.settings.get("autoscaling", {}).get("max_replicas", gpus.number)
        ep = self.settings.get("expert_parallel_size", "auto")
        layouts = [
            Layout(tp, dcp, dtype, min(most, gpus.number // tp))
            for dcp in self._choices("decode_context_parallel_size", sizes)
            for tp in self._choices("tensor_parallel_size", sizes)
            for dtype in self._choices("kv_cache_dtype", ["auto", "fp8"])
            if tp % dcp == 0 and (ep == "auto" or tp % ep == 0) and tp <= gpus.number
        ]
        too_few = 0  # Ranks that cannot hold the weights alone. That is shown once, and fewer are not tried.
        for layout in sorted(layouts, key=lambda layout: -layout.tensor_parallel_size):
            if layout.tensor_parallel_size <= too_few:
                layouts.remove(layout)
                continue
            try:
                self._fill(layout, gpus.card)
            except ConfigError as error:
                layout.refusal = str(error)
            if layout.weights_bytes >= gpus.card.nbytes:
                too_few = layout.tensor_parallel_size
        return layouts

    def _choices(self, name: str, choices: list[Any]) -> list[Any]:
        return [self.settings[name]] if name in self.settings else choices

    def _fill(self, layout: Layout, card: GpuSpec) -> None:
        backend = {} if card.hopper else {"kernel_backend": "portable"}
        config = Config.checked(**self.settings | layout.settings | backend)
        tp, dcp = layout.tensor_parallel_size, layout.decode_context_parallel_size
        self.progress(f"TP {tp} x DCP {dcp}")
        footprint = self._footprints[tp] = self._footprints.get(tp) or Footprint(config, self.outline)
        layout.weights_bytes = footprint.weights
        if footprint.weights >= card.nbytes:
            return
        each = self._agents_per_replica(layout)
        at_once = choose_sizes(config, self.outline.spec, torch.device("cuda")).max_num_seqs
        if each > at_once and not config.max_num_seqs:
            layout.max_num_seqs = each
            config = config.model_copy(update={"max_num_seqs": each})
        memory = footprint.memory(config, card.nbytes)
        layout.scratch_bytes = memory.scratch
        layout.other_bytes = footprint.other
        sizes = footprint.sizes
        blocks = memory.blocks(config, sizes)
        layout.kv_bytes = blocks * memory.block
        layout.kv_tokens = blocks * sizes.block_tokens
        if blocks >= sizes.blocks:
            needed = -(-(self.context + lookahead(sizes.drafts)) // sizes.block_tokens)
            held = min(blocks // needed, sizes.max_num_seqs)
            layout.agents = layout.replicas * held
            layout.fits = held >= each
        if self.estimates and each <= sizes.max_num_seqs:
            self._estimate(layout, footprint, each, card)

    def _estimate(self, layout: Layout, footprint: Footprint, agents: int, card: GpuSpec) -> None:
        """`agents` are one replica's."""
        step = footprint.decode(agents, self.context, card)
        rate = footprint.prefill_rate(self.context, card)
        tokens_per_step = sum(ACCEPTANCE**drafts for drafts in range(footprint.sizes.drafts + 1))
        layout.floor_ms = round(step.floor_ms, 2)
        layout.step_ms = round(step.total_ms, 2)
        layout.link_ms = round(step.link_ms, 2)
        layout.prefill_tokens_per_s = round(rate)
        layout.ms_per_token = round(step.total_ms / tokens_per_step + 1e3 * agents * PROMPT_TOKENS / rate, 3)

    def advice(self, gpus: Gpus, layouts: list[Layout]) -> list[str]:
        """What would fit, when none of `layouts` does: less work on these GPUs, or the fewest cards like them."""
        advice = []
        quick = replace(self, estimates=False)
        if most := quick._most_agents(gpus, layouts):
            advice.append(f"--agents {most}")
        longest_k = max(map(self._longest_context, layouts), default=0) // 1024
        if 1 < longest_k <= self.context // 1024:
            advice.append(f"--context {longest_k - 1}k")  # The rest is for part-filled blocks.
        for name in MEASURED if gpus.name in MEASURED else [gpus.name]:
            choices = (Gpus(1 << power, name) for power in range(MOST_GPUS.bit_length()))
            larger = (each for each in choices if each.number * each.card.nbytes > gpus.number * gpus.card.nbytes)
            if found := next((more for more in larger if any(x.fits for x in quick.layouts(more))), None):
                advice.append(f"--gpus {found}")
        return advice

    def _longest_context(self, layout: Layout) -> int:
        """The longest context that this layout could hold for every agent at once."""
        each = self._agents_per_replica(layout)
        max_num_seqs = self.settings.get("max_num_seqs")
        if max_num_seqs and each > max_num_seqs:
            return 0
        return layout.kv_tokens // each

    def _agents_per_replica(self, layout: Layout) -> int:
        return -(-self.agents // layout.replicas)

    def _most_agents(self, gpus: Gpus, layouts: list[Layout]) -> int:
        """Each sequence has state of its own, so planning for too many can leave room for none."""
        if (most := max((x.agents for x in layouts), default=0)) or not any(x.max_num_seqs for x in layouts):
            return most
        fewer = replace(self, agents=self.agents // 2)
        return fewer._most_agents(gpus, fewer.layouts(gpus))
