"""How long a step with prompt rows takes, learned while serving, and how many rows therefore fit in one."""

from typing import NamedTuple, Self

from braid.config import PREFILL_GROUP
from braid.engine.buckets import padded
from braid.engine.plan import StepPlan

LEAST_ROWS = 256  # A step may take this many prompt rows however slow it is. Fewer would make too little progress.
LEARNING_RATE = 0.5  # How much of its error, as a ratio, one step corrects.
MAX_SURPRISE = 4.0  # A step that was slower or faster than expected by more than this counts as no further off.
DOUBLING_DEPTH = 1 << 18  # Where no timing is used, a row this deep counts as two. That is about so in GLM-5.2.


class StepParts(NamedTuple):
    """The parts of a step's time: each is a count, or the seconds that one of it takes."""

    step: float
    decoding_request: float
    prompt_row: float
    prompt_row_by_depth: float  # Deeper rows attend to more.


# A large model's. Depth is overrated, so that the first deep turn takes too few rows rather than too many.
FIRST_GUESS = StepParts(step=0.04, decoding_request=4e-4, prompt_row=3e-5, prompt_row_by_depth=5e-10)


class StepTimes:
    def __init__(self) -> None:
        self.costs = FIRST_GUESS
        self._observed = False

    def predict(self, plan: StepPlan) -> float:
        return sum(self._parts(plan))

    def observe(self, plan: StepPlan, seconds: float) -> None:
        """Each cost takes the blame in proportion to its part of the step. Scaling keeps them all positive."""
        parts = self._parts(plan)
        predicted = sum(parts)
        surprise = min(max(seconds / predicted, 1 / MAX_SURPRISE), MAX_SURPRISE)
        shares = [part / predicted for part in parts]
        if self._observed:
            rate = LEARNING_RATE / sum(share * share for share in shares)
            exponents = [rate * share for share in shares]
        else:  # The guess was for another model, so all of it is off.
            exponents = [1.0] * len(shares)
        self.costs = StepParts(
            *(cost * surprise**exponent for cost, exponent in zip(self.costs, exponents, strict=True))
        )
        self._observed = True

    def _parts(self, plan: StepPlan) -> list[float]:
        counts = StepParts(
            step=1,
            decoding_request=len(plan.decoding),
            prompt_row=sum(len(chunk.tokens) for chunk in plan.chunks),
            prompt_row_by_depth=sum(len(chunk.tokens) * chunk.start for chunk in plan.chunks),
        )
        return [count * cost for count, cost in zip(counts, self.costs, strict=True)]


class PrefillBudget:
    """The prompt rows of one step: as many as fit in its time, rounded down so that they fill a bucket."""

    def __init__(self, costs: StepParts, seconds: float, decoding_requests: int, buckets: list[int]) -> None:
        self._costs = costs
        self._buckets = buckets
        self._seconds_left = seconds - costs.step - decoding_requests * costs.decoding_request
        self._rows_spent = 0
        self.exhausted = False

    @classmethod
    def by_depth(cls, full_depth: float, buckets: list[int]) -> Self:
        """The work of the largest bucket at `full_depth`. It uses no timing, so a lone prompt is always cut alike."""
        costs = StepParts(step=0, decoding_request=0, prompt_row=1, prompt_row_by_depth=1 / DOUBLING_DEPTH)
        return cls(costs, buckets[-1] * (1 + full_depth / DOUBLING_DEPTH), 0, buckets)

    def rows_at(self, depth: int) -> int:
        """How many more rows fit, if they start at this position."""
        affordable = max(LEAST_ROWS, self._rows_spent + self._seconds_left / self._row_s(depth))
        total = max((rows for rows in self._buckets if rows <= affordable), default=self._buckets[0])
        return max(0, total - self._rows_spent)

    def spend(self, depth: int, tokens: int) -> None:
        rows = padded(tokens)
        self.exhausted = self.rows_at(depth) - rows < PREFILL_GROUP
        self._rows_spent += rows
        self._seconds_left -= rows * self._row_s(depth)

    def _row_s(self, depth: int) -> float:
        return self._costs.prompt_row + depth * self._costs.prompt_row_by_depth
