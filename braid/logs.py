"""One log format for every process of a server."""

import logging
import sys


def log_to_stderr(name: str, level: int = logging.INFO) -> None:
    """For processes that Braid owns. Ray forwards their standard error to `serve run` and to the dashboard."""
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {name}: %(message)s"))
    logger = logging.getLogger("braid")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)
