from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from rvp.core.kinds import Isolation
from rvp.sandbox import launch
from rvp.sandbox.host import SandboxHost
from tests.support.rootfs import busybox_rootfs
from tests.support.sandboxes import sandbox_host


@pytest.fixture(params=list(Isolation), ids=str)
def tier(request: pytest.FixtureRequest) -> Isolation:
    return request.param


@pytest.fixture
def root(tmp_path: Path) -> Path:
    """An agent's folder with all that mount options, socket paths and conmon dislike in one."""
    tmp_path.chmod(0o700)
    return tmp_path / "agent: one, two ж" / ("long" * 30)


@pytest.fixture
async def host(root: Path) -> AsyncIterator[SandboxHost]:
    async with sandbox_host(root) as opened:
        yield opened


@pytest.fixture
def rootfs(tmp_path: Path) -> Path:
    return busybox_rootfs(tmp_path / "image: a, b")


@pytest.fixture
def weakened(monkeypatch: pytest.MonkeyPatch) -> Callable[..., Any]:
    """For controls: inside `with weakened(edit)`, sandboxes start from an edited OCI configuration."""

    @contextmanager
    def editing(edit: Callable[[dict[str, Any]], object]) -> Iterator[None]:
        real = launch.oci_config

        def edited(*arguments: Any) -> dict[str, Any]:
            config = real(*arguments)
            edit(config)
            return config

        with monkeypatch.context() as patch:
            patch.setattr(launch, "oci_config", edited)
            yield

    return editing
