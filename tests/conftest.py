import os

import pytest
import torch

# These run first, in this order, so that neither of two workers is left alone with one at the end.
SLOW_FILES = [
    "tests/ops/test_compile.py",
    "tests/model/test_logprobs.py",
    "tests/model/test_prefill.py",
    "tests/serving/test_glm.py",
    "tests/api/test_served.py",
    "tests/model/test_drafts.py",
    "tests/workers/test_sampler.py",
    "tests/serving/test_smollm.py",
    "tests/serving/test_placement.py",
    "tests/serving/test_offline.py",
]


def interpret_kernels():
    """Triton 3.6's interpreter takes int() of a one-element array for a loop's bounds, which NumPy 2.4 refuses."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index


if not torch.cuda.is_available():
    interpret_kernels()
if "PYTEST_XDIST_WORKER" in os.environ:  # Workers that share the cores would spin in each other's thread pools.
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--portable", action="store_true", help="ops that tests call directly leave out Hopper's kernels")


@pytest.fixture(autouse=True)
def _kernel_backend(request):
    if not request.config.getoption("--portable"):
        yield
        return
    from braid.ops.gpu import H200
    from braid.ops.kernels.launch import running_on

    with running_on(H200._replace(portable=True)):
        yield


def pytest_collection_modifyitems(items):
    places = {file: place for place, file in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.checkpoints import tiny_glm

    return tiny_glm(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def short(tmp_path_factory):
    from tests.checkpoints import short_glm

    return short_glm(tmp_path_factory.mktemp("short"))


@pytest.fixture(scope="session")
def draftable(tmp_path_factory):
    from tests.checkpoints import tiny_glm

    return tiny_glm(tmp_path_factory.mktemp("draftable"), draftable=True)
