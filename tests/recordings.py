"""Recordings for tests to read."""

from braid.recording import read
from tests.serving.server import wait_until


def written(folder, count):
    wait_until(lambda: sum(file.read_text().count("\n") for file in folder.glob("*")) >= count, 30, "the records")
    return read(folder)
