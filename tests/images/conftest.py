import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rvp.sandbox.images import ImageStore, RegistrySource, ScanRules, fetch
from rvp.sandbox.images import store as store_module
from tests.images.front import Front
from tests.support.images import TestImage
from tests.support.registry import running_registry


@pytest.fixture(autouse=True)
def _retry_at_once(monkeypatch):
    monkeypatch.setattr(fetch, "FIRST_RETRY_DELAY_S", 0)


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture
async def new_front():
    fronts = []

    async def start(tls=None):
        fronts.append(Front())
        await fronts[-1].start(tls)
        return fronts[-1]

    yield start
    for started in fronts:
        await started.stop()


@pytest.fixture
async def front(new_front):
    return await new_front()


@pytest.fixture
async def new_store(tmp_path):
    stores = []

    def open_store(name="other", *, max_bytes=1024**3, allow_loopback=True):
        stores.append(ImageStore(tmp_path / name, max_bytes=max_bytes, allow_loopback=allow_loopback))
        return stores[-1]

    yield open_store
    for opened in stores:
        await opened.close()


@pytest.fixture
async def store(new_store):
    return new_store("store")


@pytest.fixture
def pull(store, front):
    """Resolve and acquire a reference, a source, or a TestImage, which the front then serves."""

    async def run(what, store=store, *, holder="job", rules=None):
        what = front.add(what) if isinstance(what, TestImage) else what
        resolved = await store.resolve(RegistrySource(what) if isinstance(what, str) else what)
        return await store.acquire(resolved, holder=holder, rules=rules or ScanRules("0", ""))

    return run


@pytest.fixture
def orders(monkeypatch):
    """Every order that a worker process was started for."""
    given = []
    run_worker = store_module.run_worker

    async def recording(order):
        given.append(order)
        return await run_worker(order)

    monkeypatch.setattr(store_module, "run_worker", recording)
    return given


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, with its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=tests")
    now = datetime.now(UTC)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    path.write_bytes(
        signed.public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return path


@pytest.fixture
async def tls_front(new_front, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    return await new_front(context)
