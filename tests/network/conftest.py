from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import pytest

from rvp.sandbox.network import Uplink, addresses
from tests.network.bare_job import BareJobs
from tests.support.netlab import NetLab
from tests.support.rootfs import busybox_rootfs


@pytest.fixture
def lab(monkeypatch: pytest.MonkeyPatch) -> Iterator[NetLab]:
    """The test, its event loop and all that it starts are on the lab's home PC."""
    monkeypatch.setattr(addresses, "_outside", ())
    with NetLab() as lab, lab.home.entered():
        yield lab


@pytest.fixture
def root(tmp_path: Path) -> Path:
    return tmp_path / f"an agent's {'long ' * 30}folder"


@pytest.fixture
async def uplink(lab: NetLab, root: Path) -> AsyncIterator[Uplink]:
    uplink = Uplink(root)
    yield uplink
    await uplink.purge()


@pytest.fixture
def jobs(lab: NetLab) -> Iterator[BareJobs]:
    jobs = BareJobs()
    yield jobs
    jobs.close()


@pytest.fixture(scope="session")
def rootfs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return busybox_rootfs(tmp_path_factory.mktemp("busybox"))
