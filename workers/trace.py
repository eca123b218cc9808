"""A torch profile of this rank's next steps, for Perfetto or chrome://tracing."""

import logging
import os
import tempfile
import time
from pathlib import Path

from torch.profiler import profile

log = logging.getLogger(__name__)

MAX_STEPS = 64  # Writing a trace stalls the rank, so a forgotten one must not grow.


class Trace:
    def __init__(self, folder: str | None, rank: int) -> None:
        self._folder = Path(folder or tempfile.gettempdir()).expanduser()
        self._rank = rank
        self._profile: profile | None = None
        self._steps = 0

    def switch(self, on: bool) -> None:
        if on and not self._profile:
            self._profile = profile()
            self._steps = 0
            self._profile.start()
        elif self._profile and not on:
            done, self._profile = self._profile, None
            done.stop()
            path = self._folder / f"braid-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-rank{self._rank}.json"
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                path.touch()  # The exporter would fail in silence.
                done.export_chrome_trace(str(path))
                log.info("Wrote a trace of %d steps to %s", self._steps, path)
            except OSError as error:
                log.error("profile_dir cannot be written: %s", error)

    def count_step(self) -> None:
        self._steps += 1
        if self._steps >= MAX_STEPS:
            self.switch(on=False)
