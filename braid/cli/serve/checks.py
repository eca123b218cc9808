"""What `braid serve` finds out before Ray starts, quickest first, and the download."""

import errno
import logging
import os
import signal
import socket
from difflib import get_close_matches
from pathlib import Path
from subprocess import CalledProcessError

from braid.cli.serve.serve_config import HttpAddress
from braid.config import Config, ConfigError
from braid.files import checkpoint_folder
from braid.workers.preflight import check_driver

log = logging.getLogger("braid")


def check_port(http_address: HttpAddress) -> None:
    """HAProxy would share a port with another HAProxy, and each server would get half of the requests."""
    family = socket.AF_INET6 if ":" in http_address.host else socket.AF_INET
    try:
        socket.create_server(http_address, family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {http_address.port} is in use. Stop what listens there, or choose another"
            ) from None
        raise ConfigError(f"cannot listen on {http_address.host}, port {http_address.port}: {error.strerror}") from None


def prepare_model(config: Config) -> None:
    """Refuses what could not start on this machine. Only then does it fetch the weights, which may take hours."""
    _check_path(config.model)
    check_driver(config)
    log.info("Checking %s", config.model)
    try:
        checkpoint_folder(config, weights=False)
    except ConfigError as error:
        raise ConfigError(f"{error}{_suggest_folder(config.model)}") from None
    from braid.cli.check import node  # These two import torch.
    from braid.model.checkpoint import Checkpoint

    if _uses_gpus(config):
        _check_gpu_count(config)
        _check_c_compiler(config)
    if faults := [step["detail"] for step in node.check(config, run=False).steps if not step["ok"]]:
        raise ConfigError("\n".join(faults))
    node.check_files(config)
    if not config.random_weights:
        Checkpoint.open(_download(config))


def _download(config: Config) -> Path:
    """After Ctrl-C the hub's library finishes the shards that it has begun, which can take minutes."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        log.warning("Stopping once the files that are on their way have arrived. Press Ctrl-C again to stop now")
        raise KeyboardInterrupt

    former = signal.signal(signal.SIGINT, interrupt)
    try:
        return checkpoint_folder(config, weights=True)
    finally:
        signal.signal(signal.SIGINT, former)


def _check_path(model: str) -> None:
    """What cannot be a Hugging Face id, which is `owner/name`, is taken for a folder."""
    path = Path(model).expanduser()
    if not os.path.exists(path) and (model.startswith(("/", ".", "~")) or model.count("/") > 1):
        raise ConfigError(f"there is no folder '{path}'{_suggest_folder(model)}")


def _suggest_folder(model: str) -> str:
    """A further line for an error, if a folder has nearly that path."""
    path = missing = Path(model).expanduser()
    while not os.path.exists(missing.parent):
        missing = missing.parent
    close = get_close_matches(missing.name, [folder.name for folder in missing.parent.glob("*/")], n=1)
    return f"\nDid you mean '{missing.parent / close[0] / path.relative_to(missing)}'?" if close else ""


def _uses_gpus(config: Config) -> bool:
    import torch

    if config.device == "auto":
        return bool(torch.cuda.device_count() or config.accelerator_type)
    return config.device == "cuda"


def _check_gpu_count(config: Config) -> None:
    """Ray would wait without end for GPUs that this machine lacks."""
    import torch

    found = torch.cuda.device_count()
    replicas = max(config.autoscaling.min_replicas, 1)
    needed = -(-replicas * config.rank_processes // config.ranks_per_gpu)
    if needed > found:
        raise ConfigError(
            f"{replicas} x tensor_parallel_size {config.tensor_parallel_size} needs {needed} GPU(s), "
            f"but torch {torch.__version__} sees {found} on this machine. To use a cluster's, give --address"
        )
    if kind := config.accelerator_type:
        name = torch.cuda.get_device_name()
        if kind not in name:
            raise ConfigError(f"accelerator_type is '{kind}', but this machine has an {name}")


def _check_c_compiler(config: Config) -> None:
    """Triton compiles C to launch its kernels. A rank would find that out only after the download."""
    import torch
    from triton.backends.nvidia.driver import CudaUtils

    from braid.ops.gpu import OLDEST

    if config.dtype == "float32" or config.kernel_cache_dir:  # No kernels, or maybe all of them compiled elsewhere.
        return
    try:
        CudaUtils()
    except Exception as error:
        if torch.cuda.is_available() and torch.cuda.get_device_capability() >= OLDEST:
            cause = f"{error.cmd[0]} failed" if isinstance(error, CalledProcessError) else " ".join(str(error).split())
            raise ConfigError(
                "Triton needs a C compiler, Python's headers (Debian's gcc and python3-dev) and the driver's "
                f"libcuda.so.1, but here: {cause}"
            ) from None
