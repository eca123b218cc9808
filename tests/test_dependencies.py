"""A user's install takes the newest releases that pyproject.toml admits. The long tests make one and serve from it."""

import re
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BROUGHT_BY = {  # Modules that are not named after a dependency.
    "cuda": "torch",
    "deep_gemm": "sgl-deep-gemm",
    "flashinfer": "flashinfer-python",
    "opentelemetry": "opentelemetry-exporter-otlp",
    "pydantic_core": "pydantic",
    "pynvml": "nvidia-ml-py",
    "starlette": "fastapi",
    "yaml": "pyyaml",
    "zmq": "pyzmq",
}


def test_no_dependency_admits_a_major_release_that_has_not_been_tried():
    requirements = map(Requirement, PROJECT["dependencies"])
    assert [each.name for each in requirements if "9999" in each.specifier] == []


def test_every_import_is_of_a_declared_dependency():
    """The dev extra brings much else, so no other quick test would notice."""
    extras = [lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev"]
    declared = {Requirement(line).name for lines in (PROJECT["dependencies"], *extras) for line in lines}
    files = [*ROOT.glob("braid/*.py"), *(file for folder in ROOT.glob("braid/*/") for file in folder.rglob("*.py"))]
    statement = re.compile(r"^ *(?:import (\w+)[\w.]*(?: as \w+)?(?: +#.*)?$|from (\w+)[\w.]* import )", re.MULTILINE)
    modules = {"".join(found) for file in files for found in statement.findall(file.read_text())}
    assert "triton" in modules
    needed = {BROUGHT_BY.get(name, name.replace("_", "-")) for name in modules - sys.stdlib_module_names - {"braid"}}
    assert needed - declared == set()
