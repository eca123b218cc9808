import itertools

import pytest

from tests.api.scripted import Api
from tests.api.templates import TEMPLATES


@pytest.fixture
def make_api(tmp_path):
    numbers = itertools.count()

    def make(template="glm", **settings):
        if template and "{" not in template and template not in TEMPLATES:
            pytest.skip(f"{template}'s template is not at hand")
        return Api(tmp_path / str(next(numbers)), template, **settings)

    return make


@pytest.fixture
def api(make_api):
    return make_api()
