"""Debian's docker-registry, on a free loopback port."""

import hashlib
import http.client
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

_CONFIG = """\
version: 0.1
log: {{level: info, accesslog: {{disabled: true}}}}
storage:
  filesystem: {{rootdirectory: "{folder}/data"}}
  maintenance: {{uploadpurging: {{enabled: false}}}}
http: {{addr: "127.0.0.1:0", secret: tests}}
"""


@dataclass(frozen=True)
class Registry:
    host: str
    folder: Path

    def blob_path(self, digest: str) -> Path:
        """Where the registry keeps a blob, for a test that wants to damage it."""
        value = digest.removeprefix("sha256:")
        return self.folder / "data/docker/registry/v2/blobs/sha256" / value[:2] / value / "data"

    def put_blob(self, repository: str, data: bytes) -> None:
        upload = urlsplit(self._send("POST", f"/v2/{repository}/blobs/uploads/")["Location"])
        digest = hashlib.sha256(data).hexdigest()
        self._send("PUT", f"{upload.path}?{upload.query}&digest=sha256:{digest}", data)

    def put_manifest(self, repository: str, tag_or_digest: str, data: bytes, media_type: str) -> None:
        self._send("PUT", f"/v2/{repository}/manifests/{tag_or_digest}", data, media_type)

    def _send(
        self, method: str, path: str, body: bytes = b"", media_type: str = "application/octet-stream"
    ) -> http.client.HTTPMessage:
        with closing(http.client.HTTPConnection(self.host, timeout=120)) as connection:
            connection.request(method, path, body, {"Content-Type": media_type})
            response = connection.getresponse()
            assert response.status < 300, f"{method} {path}: {response.status} {response.read()!r}"
            return response.headers


@contextmanager
def running_registry(folder: Path) -> Iterator[Registry]:
    folder.mkdir(parents=True, exist_ok=True)
    config, log = folder / "config.yml", folder / "registry.log"
    config.write_text(_CONFIG.format(folder=folder))
    with log.open("wb") as output:
        process = subprocess.Popen(["docker-registry", "serve", config], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while not (listening := re.search(r'listening on (127\.0\.0\.1:\d+)"', log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.01)
        yield Registry(listening[1], folder)
    finally:
        process.kill()
        process.wait()
