"""What replicas push to ingresses over ZeroMQ. A Serve message for each token would cost more than the step."""

from msgspec import Struct

from braid.config import Config
from braid.protocol import EngineInfo, Output, Stats
from braid.workers.nvml import Reading

STATUS_S = 0.2  # Between statuses: the most by which /metrics trails an engine.
SUBSCRIBE_S = 1.0  # Between an ingress's calls for statuses: how soon it finds a new replica.


def model_version_of(application: str, config: Config) -> str:
    """An ingress uses only replicas for which this is the same, since during an update others may hold other weights.

    A release that changes these messages, or `Request`, must change it too.
    """
    return f"braid {application} {config.model} {config.revision} {config.hf_overrides or ''}"


class Delivery(Struct, frozen=True, tag=True):
    """One step's outputs for one ingress. Each is numbered within its request, so that a gap cannot pass unseen."""

    replica: str
    outputs: list[tuple[int, Output]]


class Histogram(Struct, array_like=True):
    counts: list[int]  # For each bucket alone, the last being unbounded.
    total: float = 0.0


class Status(Struct, frozen=True, tag=True):
    """A replica's heartbeat, with all that routing and `/metrics` need."""

    replica: str
    info: EngineInfo
    stats: Stats
    finished: dict[str, int]  # Requests, by reason.
    histograms: dict[str, Histogram]
    prefix_hashes: list[int] = []  # Of the prompts taken since the last status to this ingress; see `prefixes`.
    gpus: dict[int, Reading] = {}  # By rank.


class Unsubscribed(Struct, frozen=True, tag=True):
    """No more statuses will come: the replica is ending, or the ingress has stopped asking for them."""

    replica: str


Push = Delivery | Status | Unsubscribed


class Lost(Struct, frozen=True):
    """What `Replica.generate` returns when its engine is gone. A value, since Serve's transports retype errors."""

    reason: str
    started: bool = True  # Whether the request could be the cause. If not, the loss is not counted against it.
    isolated: bool = False  # Whether it was starting alone there, and so is to blame; see `quarantine`.
