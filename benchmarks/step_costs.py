"""The time of any step of a node, fitted to the steps that `braid bench forward --simulate --results` recorded."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from braid.cli.forward.cases import Case
from braid.cli.measuring import read_input
from braid.config import ConfigError


class Curve:
    """Seconds, piecewise linear in `scale(size)` through the recorded sizes, plus a cost for each key attended to.

    The rows show that cost only if one size was recorded at two contexts. Otherwise each size's own context stands
    for all. Past the first and the last size, the nearest piece goes on.
    """

    def __init__(self, points: list[tuple[int, int, float]], scale: Callable[[float], float]) -> None:
        """A point is a size, its context and its seconds."""
        sizes = sorted({size for size, _, _ in points})
        self._scale = scale
        self._knots = [scale(size) for size in sizes]
        columns = [[float(size == each) for size, _, _ in points] for each in sizes]
        if len(points) > len(sizes):
            columns.append([size * context / 1e6 for size, context, _ in points])
        fitted = np.linalg.lstsq(np.array(columns).T, [seconds for _, _, seconds in points], rcond=None)[0].tolist()
        self._heights = fitted[: len(sizes)]
        self._key_s = sum(fitted[len(sizes) :]) / 1e6

    def seconds(self, size: int, keys: int) -> float:
        """`keys` is the context, summed over the requests or the rows."""
        at = self._scale(size)
        knots = self._knots
        heights = self._heights
        upper = next((index for index in range(1, len(knots)) if at <= knots[index]), len(knots) - 1)
        slope = (heights[upper] - heights[upper - 1]) / (knots[upper] - knots[upper - 1])
        return heights[upper] + slope * (at - knots[upper]) + self._key_s * keys


class StepCosts:
    """A mixed step costs both of its parts, less a fitted share of the smaller. With no mixed row, that share is 0."""

    def __init__(self, path: Path, layout: str) -> None:
        rows = [json.loads(line) for line in read_input(path).splitlines() if line.strip()]
        latest = {Case.parse(row["case"])[1:]: row for row in rows if row["layout"] == layout}
        self.recorded = {row["case"]: row["step_ms"] for row in latest.values()}
        cases = [(Case.parse(name), ms / 1000) for name, ms in self.recorded.items()]
        decode = [(case.requests, case.context, seconds) for case, seconds in cases if not case.rows]
        prefill = [(case.rows, case.depth, seconds) for case, seconds in cases if not case.requests]
        if min(len({size for size, _, _ in points}) for points in (decode, prefill)) < 2:
            raise ConfigError(f"{path} needs two sizes of decode step and two of prefill chunk for {layout}")
        # The experts that a batch reads grow more slowly than its requests, and the square root follows that.
        self._decode = Curve(decode, lambda requests: requests**0.5)
        self._prefill = Curve(prefill, float)
        savings = []
        for case, seconds in cases:
            if case.requests and case.rows:
                parts = self._parts(case.requests, case.requests * case.context, case.rows, case.rows * case.depth)
                savings.append((sum(parts) - seconds) / min(parts))
        self.overlap = float(np.mean(savings)) if savings else 0.0

    def seconds(self, requests: int, decode_keys: int, rows: int, prefill_keys: int) -> float:
        parts = self._parts(requests, decode_keys, rows, prefill_keys)
        return sum(parts) - self.overlap * min(parts)

    def _parts(self, requests: int, decode_keys: int, rows: int, prefill_keys: int) -> tuple[float, float]:
        decode = self._decode.seconds(requests, decode_keys) if requests else 0.0
        prefill = self._prefill.seconds(rows, prefill_keys) if rows else 0.0
        return decode, prefill
