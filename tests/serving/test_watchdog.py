from braid.config import Config
from braid.workers.transport import Heartbeat
from braid.workers.watchdog import BEAT_S, Watchdog

LIMIT_S = 5
TICKS = int(LIMIT_S / BEAT_S)


def beat(rank, stage="serving", progress=0, **counts):
    return Heartbeat(rank, 100 + rank, stage, progress, **counts)


def verdict(beats_at, serving=True):
    """The first complaint in three times the limit, with three ranks."""
    watchdog = Watchdog(Config(model="m", tensor_parallel_size=3, step_timeout_s=LIMIT_S, startup_timeout_s=LIMIT_S))
    if serving:
        watchdog.start_serving()
    for tick in range(3 * TICKS):
        for each in beats_at(tick):
            watchdog.hear(each)
        if complaint := watchdog.tick():
            assert tick >= TICKS
            return complaint
    return None


def test_an_idle_replica_is_healthy():
    assert verdict(lambda t: [beat(0, polls=t), beat(1), beat(2)]) is None


def test_long_steps_that_land_are_healthy():
    def beats(t):
        return [beat(rank, launched=t // TICKS + 2, collected=t // TICKS) for rank in range(3)]

    assert verdict(beats) is None


def test_a_silent_rank_is_named_even_when_idle():
    complaint = verdict(lambda t: [beat(0, polls=t), beat(1)] + [beat(2)] * (t < 2))
    assert complaint == "no progress for 5 s (step_timeout_s): rank 2 sends no heartbeat"


def test_the_rank_that_the_others_wait_for_is_named():
    def beats(t):
        return [
            beat(0, polls=t, launched=8, collected=7),
            beat(1, launched=7, collected=7),
            beat(2, launched=8, collected=7),
        ]

    assert "rank 1 has not launched step 8" in verdict(beats)


def test_a_hung_device_and_a_hung_scheduler_are_told_apart():
    assert "every rank launched step 8" in verdict(lambda t: [beat(r, launched=8, collected=7) for r in range(3)])
    assert "rank 0 is stuck between steps" in verdict(lambda t: [beat(r, launched=8, collected=8) for r in range(3)])


def test_start_up_may_be_slow_while_any_rank_advances():
    assert verdict(lambda t: [beat(0), beat(1, "loading", t // TICKS), beat(2)], serving=False) is None


def test_a_ready_rank_does_not_hide_a_stalled_one():
    complaint = verdict(lambda t: [beat(0, polls=t), beat(1, "loading"), beat(2)], serving=False)
    assert "startup_timeout_s" in complaint and "rank 1 is at 'loading'" in complaint
