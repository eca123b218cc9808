"""One log format for every process of a server."""

import logging
import re
import sys

# Finds a line of this format among Ray's, which puts the name of the process before it.
LINE = re.compile(
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (?:DEBUG|INFO|WARNING|ERROR) (?:braid|ingress|replica|rank)\b.*"
)


def log_to_stderr(name: str, level: str, *, quiet: bool = False) -> None:
    """For processes that Braid owns. Ray forwards their standard error to `serve run` and to the dashboard.

    `level` is the setting `log_level`. A `quiet` process would repeat another's lines, so it keeps to warnings.
    """
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {name}: %(message)s"))
    logger = logging.getLogger("braid")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel("WARNING" if quiet and level == "info" else level.upper())
