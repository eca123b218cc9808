"""95% intervals that hold with few samples."""

import math

import numpy as np
from numpy.typing import NDArray

Z = 1.959964
RESAMPLES = 2000


def margins(differences: NDArray[np.float64]) -> NDArray[np.float64]:
    """[pairs, figures] to [figures]: the half-widths about the means within which 95% of trials have every true mean.

    A wild bootstrap of the largest t: each resample flips the signs of whole pairs' residuals, which keeps the
    figures' correlation. Resampling the pairs themselves misses 5% by far when they are few. It needs six at least.
    """
    pairs = len(differences)
    residuals = differences - differences.mean(axis=0)
    spread = residuals.std(axis=0)
    signs = np.random.default_rng(0).choice((-1.0, 1.0), (RESAMPLES, pairs))
    means = signs @ (residuals / np.where(spread > 0, spread, 1)) / pairs
    largest = np.abs(means).max(axis=1)
    largest /= np.sqrt(np.maximum(1 - largest**2, 1e-6))  # Flips keep the sum of squares, so the mean gives the spread.
    return np.quantile(largest, 0.95) * spread


def share(right: int, total: int) -> tuple[float, float]:
    """Wilson's interval."""
    centre = right + Z**2 / 2
    half = Z * math.sqrt(right * (total - right) / total + Z**2 / 4)
    return max((centre - half) / (total + Z**2), 0.0), min((centre + half) / (total + Z**2), 1.0)


def share_change(gained: int, lost: int, total: int) -> tuple[float, float]:
    """For two scores on the same items: Bonett and Price's interval, which counts one more gained and one more lost."""
    up = (gained + 1) / (total + 2)
    down = (lost + 1) / (total + 2)
    half = Z * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    return max(up - down - half, -1.0), min(up - down + half, 1.0)
