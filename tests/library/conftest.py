import pytest
from networks import TARGETS


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def target(request):
    return request.param
