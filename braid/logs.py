"""One log format for every process of a server."""

import logging
import re
import sys
import time
from collections.abc import Callable

# Matches a line of this format from its start, where Ray may have put the name of a process, in colour.
LINE = re.compile(
    r"(?:\S*\([^()]* pid=[^()]*\)\S* )?"
    r"(?P<line>[\d-]{10} [\d:,]{12} [A-Z]+ (?P<source>braid|ingress|replica|rank)(?: \w+)?: (?P<message>.*))"
)
STAGE_S = 10.0
# Ray's relay drops the start of a line that holds the first of these, and all of a line that holds the second.
RAY_MARKERS = "info_message", "tqdm_magic"


class _Formatter(logging.Formatter):
    """A message may quote a client, whose text must neither start a line nor speak to Ray."""

    def format(self, record: logging.LogRecord) -> str:
        text = "\n  ".join(super().format(record).splitlines())
        for marker in RAY_MARKERS:
            text = text.replace(marker, marker.replace("_", r"\u005f"))  # JSON reads it as the same text.
        return text


def log_to_stderr(name: str, level: str, *, quiet: bool = False) -> None:
    """For processes that Braid owns. Ray forwards their standard error to `serve run` and to the dashboard.

    `level` is the setting `log_level`. A `quiet` process would repeat another's lines, so it keeps to warnings.
    """
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(_Formatter(f"%(asctime)s %(levelname)s {name}: %(message)s"))
    logger = logging.getLogger("braid")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel("WARNING" if quiet and level == "info" else level.upper())


def logging_stages(progress: Callable[[str], None]) -> Callable[[str], None]:
    """`progress`, which now also logs a stage of the start-up every `STAGE_S`. A bar would not survive Ray's relay."""
    due = time.monotonic() + STAGE_S

    def note(stage: str) -> None:
        nonlocal due
        progress(stage)
        if time.monotonic() >= due:
            due = time.monotonic() + STAGE_S
            logging.getLogger("braid").info("Starting: %s", stage)

    return note
