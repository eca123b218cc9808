"""RoPE's frequencies, with the scalings that stretch them over a longer context."""

import math
from typing import NamedTuple

from braid.config import ConfigError
from braid.model.fields import Fields, require, typed


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # Radians for each position; one for each pair of rotated channels.
    gain: float = 1.0  # On the attention scores of all channels.
    positions: int = 0  # How far the scaling reaches, which may be past max_position_embeddings.


def read_rope(c: Fields, dim: int, latent: bool = False) -> Rope:
    """`dim` is the head's width, or with `latent` that of MLA's rotated part."""
    rope = {name: c[name] for name in ("rope_theta", "partial_rotary_factor") if c.get(name)}
    for dialect in ("rope_parameters", "rope_scaling"):  # Users add the second to a config that has the first.
        given = typed(c.get(dialect, {}))
        rope |= ({"rope_type": given["type"]} if "type" in given else {}) | given
    theta, width = rope.get("rope_theta", 10000), int(dim * rope.get("partial_rotary_factor", 1))
    plain = [theta ** (-i / width) for i in range(0, width, 2)]
    match rope.get("rope_type", "default"):
        case "default":
            return Rope(tuple(plain))
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            turns = (f * rope["original_max_position_embeddings"] / math.tau for f in plain)
            slowed, gain = [(high - turn) / (high - low) for turn in turns], 1.0
        case "yarn":
            slowed, gain = _yarn_ramp(rope, theta, width), _yarn_gain(rope, latent, whole=width == dim and not latent)
        case kind:
            raise ConfigError(f"config.json asks for RoPE scaling '{kind}', which is not supported")
    shares = (min(1, max(0, share)) for share in slowed)
    frequencies = tuple(f * (1 - s + s / rope["factor"]) for f, s in zip(plain, shares, strict=True))
    reach = rope["factor"] * rope["original_max_position_embeddings"] if rope["rope_type"] == "yarn" else 0
    return Rope(frequencies, gain, int(reach))


def _yarn_ramp(rope: Fields, theta: float, width: int) -> list[float]:
    def pair(turns: float) -> float:
        """The pair that makes this many turns over the original context."""
        return width * math.log(rope["original_max_position_embeddings"] / (math.tau * turns)) / (2 * math.log(theta))

    require(rope, truncate=True)
    low = max(0, math.floor(pair(rope.get("beta_fast") or 32)))
    high = min(width - 1, math.ceil(pair(rope.get("beta_slow") or 1)))
    return [(i - low) / max(high - low, 1e-3) for i in range(width // 2)]


def _yarn_gain(rope: Fields, latent: bool, whole: bool) -> float:
    """YaRN lengthens the rotated channels, which is a gain on the scores only if the `whole` head is rotated."""

    def length(mscale: float) -> float:
        return 0.1 * mscale * math.log(max(1, rope["factor"])) + 1

    mscale, everywhere = rope.get("mscale"), rope.get("mscale_all_dim") or 0
    rotated = rope.get("attention_factor") or (
        length(mscale) / length(everywhere) if mscale and everywhere else length(1)
    )
    if rotated != 1 and not whole:
        raise ConfigError("config.json asks for YaRN that lengthens only a part of each head, which is not supported")
    return (length(everywhere) if latent else rotated) ** 2
