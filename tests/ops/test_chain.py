"""A kernel that reads anything ahead of its wait must say what, since nothing else shows whether that is safe."""

import ast
from pathlib import Path

import pytest

import braid.ops.kernels

FOLDER = Path(braid.ops.kernels.__file__).parent
STATEMENT = "Before it waits, it reads"
READS = {"tl.load", "gl.load", "prefetch"}


def calls(function):
    found = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
    return [ast.unparse(node.func) for node in sorted(found, key=lambda node: (node.lineno, node.col_offset))]


def early_readers():
    """The kernels in Python whose source has a read above its first `wait()`, directly or in a helper."""
    functions = [
        (path.name, node)
        for path in sorted(FOLDER.glob("*.py"))
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(each) for each in node.decorator_list)
    ]
    reads = set(READS)
    while more := {node.name for _, node in functions if reads & set(calls(node))} - reads:
        reads |= more
    for file, node in functions:
        names = calls(node)
        if "wait" in names and reads & set(names[: names.index("wait")]):
            yield pytest.param(ast.get_docstring(node) or "", id=f"{file}:{node.name}")


def cuda_sources():
    for path in sorted(FOLDER.glob("*.cu")):
        if "__global__" in (source := path.read_text()):
            yield pytest.param(source.replace("//", ""), id=path.name)


@pytest.mark.parametrize("description", [*early_readers(), *cuda_sources()])
def test_a_kernel_states_what_it_reads_before_it_waits(description):
    assert STATEMENT in " ".join(description.split())
