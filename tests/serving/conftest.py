import pytest

from tests.make_checkpoint import write_checkpoint


@pytest.fixture(scope="session")
def shallow(tmp_path_factory):
    """One layer and its MTP layer, for scenarios in which the fleet matters and the model does not."""
    return write_checkpoint("tiny", tmp_path_factory.mktemp("shallow"), layers=1, draftable=True)
