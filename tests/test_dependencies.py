"""A user's install takes the newest releases that pyproject.toml admits. The long tests make one and serve from it."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def test_no_dependency_admits_a_major_release_that_has_not_been_tried():
    requirements = map(Requirement, PROJECT["dependencies"])
    assert [each.name for each in requirements if "9999" in each.specifier] == []
