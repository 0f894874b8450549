import pytest

from tests.support.images import TestImage, busybox_layer
from tests.support.registry import running_registry


@pytest.fixture(scope="package")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="package")
def busybox(registry):
    """Its name on the loopback registry."""
    return TestImage([busybox_layer()], {"Cmd": ["sh"]}).push(registry, "library/busybox:1")


@pytest.fixture(scope="package")
def busybox_archive(tmp_path_factory):
    return TestImage([busybox_layer()], {"Cmd": ["sh"]}).write_docker_archive(
        tmp_path_factory.mktemp("saved") / "bb.tar"
    )
