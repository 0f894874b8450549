import pytest

from rvp.core.kinds import Isolation
from tests.checkpoints.fleet import running_fleet


@pytest.fixture(params=list(Isolation), ids=str)
def tier(request):
    return request.param


@pytest.fixture(scope="package")
def shared_fleet(tmp_path_factory):
    with running_fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    shared_fleet.until_online()
    yield shared_fleet
    shared_fleet.tidy()
