import pytest

from tests.checkpoints import tiny_glm


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_glm(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def draftable(tmp_path_factory):
    return tiny_glm(tmp_path_factory.mktemp("draftable"), draftable=True)
