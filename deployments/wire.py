"""What replicas push to ingresses over ZeroMQ. A Serve message for each token would cost more than the step."""

from msgspec import Struct

from braid.config import Config
from braid.protocol import EngineInfo, Output, Stats
from braid.workers.nvml import Reading

VERSION = 2  # Of a request's encoding. During an upgrade, an ingress passes over replicas that read only older ones.
STATUS_S = 0.2  # Between statuses: the most by which /metrics trails an engine.
SUBSCRIBE_S = 1.0  # Between an ingress's calls for statuses: how soon it finds a new replica.


def pool_of(application: str, config: Config) -> str:
    """Names the replicas that an ingress may use. During an update, others may hold other weights."""
    return f"braid {application} {config.model} {config.revision} {config.hf_overrides or ''}"


class Delivery(Struct, frozen=True, tag=True):
    """One step's outputs for one ingress. Each is numbered within its request, so that a gap cannot pass unseen."""

    replica: str
    outputs: list[tuple[int, Output]]


class Histogram(Struct, array_like=True):
    counts: list[int]  # For each bucket alone, the last being unbounded.
    total: float = 0.0


class Status(Struct, frozen=True, tag=True):
    replica: str
    info: EngineInfo
    stats: Stats
    finished: dict[str, int]  # Requests, by reason.
    histograms: dict[str, Histogram]
    prefix_hashes: list[int] = []  # Of the prompts taken since the last status to this ingress; see `prefixes`.
    gpus: dict[int, Reading] = {}  # By rank.
    version: int = 1


class Farewell(Struct, frozen=True, tag=True):
    replica: str


Push = Delivery | Status | Farewell


class Lost(Struct, frozen=True):
    """What `Replica.generate` returns when its engine is gone. A value, since Serve's transports retype errors."""

    reason: str
    started: bool = True  # Whether the request could be the cause. If not, the loss is not counted against it.
    on_trial: bool = False  # Whether it was the only one starting there; see `quarantine`.
