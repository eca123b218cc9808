"""The table of ops, and the backends that fill it."""

import inspect

import pytest

from braid.ops.table import Ops


@pytest.mark.parametrize("name", Ops.names())
def test_each_op_has_a_kernel_that_takes_its_references_arguments(name):
    kernel, reference = getattr(Ops().use_kernels(), name), getattr(Ops, name)
    assert kernel.__module__.startswith("braid.ops.kernels.")
    inspect.signature(kernel).bind(*inspect.signature(reference).parameters)


def test_filling_one_table_leaves_the_others_and_refuses_unknown_names():
    ops = Ops()
    ops.fill({"linear": print})
    assert ops.linear is print and Ops().linear is not print
    with pytest.raises(ValueError, match="no op named lineal"):
        ops.fill({"lineal": print})
