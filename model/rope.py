"""RoPE's frequencies, with the scalings that stretch them over a longer context."""

import math
from typing import NamedTuple

from braid.config import ConfigError
from braid.model.fields import Fields, require, typed


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # Radians for each position; one for each pair of rotated channels.
    gain: float = 1.0  # On the attention scores of all channels.
    amplitude: float = 1.0  # On the cosines and sines, so it lengthens the rotated channels alone.
    positions: int = 0  # How far the scaling reaches, which may be past max_position_embeddings.


def read_rope(c: Fields, dim: int, latent: bool = False) -> Rope:
    """`dim` is the head's width, or with `latent` that of MLA's rotated part."""
    rope = {name: c[name] for name in ("rope_theta", "partial_rotary_factor") if c.get(name)}
    for dialect in ("rope_parameters", "rope_scaling"):  # Users add the second to a config that has the first.
        given = typed(c.get(dialect, {}))
        rope |= ({"rope_type": given["type"]} if "type" in given else {}) | given
    theta = rope.get("rope_theta", 10000)
    width = int(dim * rope.get("partial_rotary_factor", 1))
    plain = [theta ** (-i / width) for i in range(0, width, 2)]
    match rope.get("rope_type", "default"):
        case "default":
            return Rope(tuple(plain))
        case "llama3":
            low = rope["low_freq_factor"]
            high = rope["high_freq_factor"]
            turns = (f * rope["original_max_position_embeddings"] / math.tau for f in plain)
            return Rope(_stretched(plain, [(high - turn) / (high - low) for turn in turns], rope["factor"]))
        case "yarn":
            return Rope(
                frequencies=_stretched(plain, _yarn_ramp(rope, theta, width), rope["factor"]),
                gain=_yarn_length(rope, rope.get("mscale_all_dim") or 0) ** 2 if latent else 1.0,
                amplitude=_yarn_amplitude(rope),
                positions=int(rope["factor"] * rope["original_max_position_embeddings"]),
            )
        case kind:
            raise ConfigError(f"config.json asks for RoPE scaling '{kind}', which is not supported")


def _stretched(frequencies: list[float], slowed: list[float], factor: float) -> tuple[float, ...]:
    """Each frequency, moved its `slowed` share of the way to one that is `factor` times lower."""
    shares = (min(1, max(0, share)) for share in slowed)
    return tuple(plain * (1 - share + share / factor) for plain, share in zip(frequencies, shares, strict=True))


def _yarn_ramp(rope: Fields, theta: float, width: int) -> list[float]:
    def pair(turns: float) -> float:
        """The pair that makes this many turns over the original context."""
        return width * math.log(rope["original_max_position_embeddings"] / (math.tau * turns)) / (2 * math.log(theta))

    require(rope, truncate=True)
    low = max(0, math.floor(pair(rope.get("beta_fast") or 32)))
    high = min(width - 1, math.ceil(pair(rope.get("beta_slow") or 1)))
    return [(i - low) / max(high - low, 1e-3) for i in range(width // 2)]


def _yarn_length(rope: Fields, mscale: float) -> float:
    return 0.1 * mscale * math.log(max(1, rope["factor"])) + 1


def _yarn_amplitude(rope: Fields) -> float:
    if rope.get("attention_factor"):
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return _yarn_length(rope, rope["mscale"]) / _yarn_length(rope, rope["mscale_all_dim"])
    return _yarn_length(rope, 1)
