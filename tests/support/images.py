"""Builds small images in memory. The same input always gives the same digests."""

import gzip
import hashlib
import io
import json
import shutil
import subprocess
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

import zstandard

from rvp.core import oci
from tests.support.registry import Registry

MTIME = 1_700_000_000
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Entry:
    """One member of a layer. Make it with file(), folder(), symlink() or hardlink()."""

    kind: bytes
    data: bytes = b""
    target: str = ""
    mode: int = 0o644
    uid: int = 0
    gid: int = 0
    mtime: float = MTIME
    xattrs: Mapping[str, bytes] = field(default_factory=dict)


def file(data: bytes | str, mode: int = 0o644, **attributes: Any) -> Entry:
    return Entry(tarfile.REGTYPE, data.encode() if isinstance(data, str) else data, mode=mode, **attributes)


def folder(mode: int = 0o755, **attributes: Any) -> Entry:
    return Entry(tarfile.DIRTYPE, mode=mode, **attributes)


def symlink(target: str, **attributes: Any) -> Entry:
    return Entry(tarfile.SYMTYPE, target=target, mode=0o777, **attributes)


def hardlink(target: str, **attributes: Any) -> Entry:
    return Entry(tarfile.LNKTYPE, target=target, **attributes)


Content = bytes | str | Entry


def layer(entries: Mapping[str, Content] | Iterable[tuple[str, Content]]) -> bytes:
    """An uncompressed layer with these members in this order. Bytes or text make a 0644 file."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for path, content in entries.items() if isinstance(entries, Mapping) else entries:
            entry = content if isinstance(content, Entry) else file(content)
            member = tarfile.TarInfo(path)
            member.type, member.size, member.linkname = entry.kind, len(entry.data), entry.target
            member.mode, member.uid, member.gid, member.mtime = entry.mode, entry.uid, entry.gid, entry.mtime
            member.pax_headers = {
                f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape")
                for name, value in entry.xattrs.items()
            }
            tar.addfile(member, io.BytesIO(entry.data))
    return buffer.getvalue()


@cache
def busybox_layer() -> bytes:
    """A static busybox with every applet in /bin, and the users root, app (1000) and nobody."""
    binary = shutil.which("busybox")
    assert binary, "busybox is missing: run scripts/setup --test"
    applets = subprocess.run([binary, "--list"], check=True, capture_output=True, text=True).stdout.split()
    return layer(
        {
            "bin": folder(),
            "bin/busybox": file(Path(binary).read_bytes(), 0o755),
            **{f"bin/{applet}": symlink("busybox") for applet in applets if applet != "busybox"},
            "etc": folder(),
            "etc/passwd": "root:x:0:0:root:/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"
            "nobody:x:65534:65534::/:/bin/false\n",
            "etc/group": "root:x:0:\napp:x:1000:\nnogroup:x:65534:\n",
            "home": folder(),
            "home/app": folder(uid=1000, gid=1000),
            "root": folder(0o700),
            "tmp": folder(0o1777),
        }
    )


def digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def descriptor(data: bytes, media_type: str) -> dict[str, Any]:
    return {"mediaType": media_type, "digest": digest(data), "size": len(data)}


class TestImage:
    """`config` holds Docker's own keys: Entrypoint, Cmd, Env, WorkingDir, User, StopSignal."""

    __test__ = False

    def __init__(
        self,
        layers: Sequence[bytes],
        config: Mapping[str, Any] | None = None,
        compression: Literal["gzip", "zstd", "none"] = "gzip",
        *,
        architecture: str = "amd64",
        docker_types: bool = False,
        diff_ids: Sequence[str] | None = None,
    ) -> None:
        self.layers = list(layers)
        self.architecture = architecture
        self.diff_ids = list(diff_ids or map(digest, layers))
        self.layer_blobs = [_compress(data, compression) for data in layers]
        self.layer_digests = [digest(blob) for blob in self.layer_blobs]
        self.config = _json(
            {
                "architecture": architecture,
                "os": "linux",
                "config": {"Env": [PATH], **(config or {})},
                "rootfs": {"type": "layers", "diff_ids": self.diff_ids},
            }
        )
        self.media_type = oci.DOCKER_MANIFEST if docker_types else oci.OCI_MANIFEST
        layer_type = oci.DOCKER_LAYER if docker_types else oci.OCI_LAYER
        if compression != "none":
            layer_type += f"{'.' if docker_types else '+'}{compression}"
        self.manifest = _json(
            {
                "schemaVersion": 2,
                "mediaType": self.media_type,
                "config": descriptor(self.config, oci.DOCKER_CONFIG if docker_types else oci.OCI_CONFIG),
                "layers": [descriptor(blob, layer_type) for blob in self.layer_blobs],
            }
        )
        self.digest = digest(self.manifest)
        self.blobs = {digest(data): data for data in (self.config, *self.layer_blobs, self.manifest)}

    def push(self, registry: Registry, name: str) -> str:
        """Upload as `repository[:tag]`, and return the reference that pulls it."""
        repository, _, tag = name.partition(":")
        for data in (self.config, *self.layer_blobs):
            registry.put_blob(repository, data)
        registry.put_manifest(repository, tag or "latest", self.manifest, self.media_type)
        return f"{registry.host}/{name}"

    def write_oci_archive(self, path: Path, name: str = "latest") -> Path:
        entry = descriptor(self.manifest, self.media_type)
        entry["annotations"] = {"org.opencontainers.image.ref.name": name}
        path.write_bytes(layer(oci_layout([entry], self.blobs.values())))
        return path

    def write_docker_archive(self, path: Path, name: str = "test:latest") -> Path:
        """As `docker save` wrote it before version 25: plain layers, and a symlink for a repeated one."""
        config_name = f"{digest(self.config)[7:]}.json"
        members: dict[str, Content] = {config_name: self.config}
        names = [f"{position:064x}/layer.tar" for position in range(len(self.layers))]
        for member, data in zip(names, self.layers, strict=True):
            first = names[self.layers.index(data)]
            members[member] = data if member == first else symlink(f"../{first}")
        members["manifest.json"] = _json([{"Config": config_name, "RepoTags": [name], "Layers": names}])
        path.write_bytes(layer(members))
        return path


def index_of(images: Sequence[TestImage]) -> bytes:
    """A multi-platform index, with an entry for each image's architecture."""
    entries = [
        descriptor(image.manifest, image.media_type)
        | {"platform": {"os": "linux", "architecture": image.architecture}}
        for image in images
    ]
    return _json({"schemaVersion": 2, "mediaType": oci.OCI_INDEX, "manifests": entries})


def oci_layout(entries: Sequence[Mapping[str, Any]], blobs: Iterable[bytes]) -> dict[str, Content]:
    return {
        **{f"blobs/sha256/{digest(data)[7:]}": data for data in blobs},
        "index.json": _json({"schemaVersion": 2, "manifests": entries}),
        "oci-layout": _json({"imageLayoutVersion": "1.0.0"}),
    }


def _compress(data: bytes, compression: str) -> bytes:
    if compression == "gzip":
        return gzip.compress(data, compresslevel=1, mtime=0)
    return zstandard.compress(data) if compression == "zstd" else data


def _json(value: object) -> bytes:
    return json.dumps(value).encode()
