import pytest
import torch

from tests.make_checkpoint import write_checkpoint


@pytest.fixture(scope="session")
def real_shapes(tmp_path_factory):
    """Seven FP8 layers at the shapes of two TP8 ranks: 13 GB. Point pytest's --basetemp at /dev/shm."""
    return write_checkpoint("rank", tmp_path_factory.mktemp("rank"), layers=7, ranks=2)


@pytest.fixture(autouse=True)
def free_the_card():
    yield
    torch.cuda.empty_cache()
