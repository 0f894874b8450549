"""Reads one image out of a `docker save` or OCI archive, for pushing to the platform."""

import gzip
import hashlib
import os
import posixpath
import tarfile
import tempfile
import threading
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from rvp.core import oci
from rvp.core.errors import InvalidInputError
from rvp.core.image_reference import PUSHED_PREFIX, parse_reference

MAX_ARCHIVE_MEMBERS = 50_000
MAX_SPOOLED_BYTES = 256 * 1024**3
_MAX_LINK_HOPS = 8
_CHUNK_BYTES = 1024**2
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")

_T = TypeVar("_T")


@dataclass(frozen=True)
class Blob:
    digest: str
    size: int
    _read: Callable[[], Iterator[bytes]]

    def chunks(self) -> Iterator[bytes]:
        """The content from its start, checked against the digest. Valid while the archive is open."""
        found = hashlib.sha256()
        for chunk in self._read():
            found.update(chunk)
            yield chunk
        if f"sha256:{found.hexdigest()}" != self.digest:
            raise InvalidInputError(f"The archive's copy of {self.digest} is corrupt: save the image again.")


@dataclass(frozen=True)
class ImageArchive:
    manifest: bytes
    blobs: list[Blob]  # The config, then each distinct layer.


class _SavedImage(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


@contextmanager
def open_archive(path: str | os.PathLike[str], name: str | None = None) -> Iterator[ImageArchive]:
    """Open an archive. `name` chooses among several images, and is ignored when there is one."""
    with ExitStack() as stack:
        try:
            archive = _read_image(_Tar(_open_seekable(Path(path), stack)), name)
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}: {error}") from None
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError):
            raise InvalidInputError(f"{path} is truncated or damaged: save the image again.") from None
        except OSError as error:
            raise InvalidInputError(f"Cannot read {path}: {error.strerror or error}.") from None
        yield archive


def _open_seekable(path: Path, stack: ExitStack) -> IO[bytes]:
    file = stack.enter_context(path.open("rb"))
    compressed = file.peek(len(oci.GZIP_MAGIC)).startswith(oci.GZIP_MAGIC)
    if file.seekable() and not compressed:
        return file
    # The table of contents comes last, and every seek backwards in gzip would start again from the top.
    source = stack.enter_context(gzip.GzipFile(fileobj=file)) if compressed else file
    spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    while chunk := source.read(_CHUNK_BYTES):
        if spool.tell() + len(chunk) > MAX_SPOOLED_BYTES:
            raise InvalidInputError(f"It expands past the limit of {MAX_SPOOLED_BYTES} bytes.")
        try:
            spool.write(chunk)
        except OSError as error:
            raise InvalidInputError(
                f"No room in {tempfile.gettempdir()} ({error.strerror}): set TMPDIR to a larger disk."
            ) from None
    spool.seek(0)
    return spool


class _Tar:
    """Members by name. Several may be read at once, from several threads."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._members: dict[str, tarfile.TarInfo] = {}
        try:
            tar = tarfile.TarFile(fileobj=file)
        except tarfile.ReadError:
            raise InvalidInputError("Not a tar archive: make one with `docker save -o FILE IMAGE`.") from None
        for count, member in enumerate(tar):
            if count >= MAX_ARCHIVE_MEMBERS:
                raise _not_an_image()
            self._members[posixpath.normpath(member.name)] = member

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def find(self, name: str) -> tarfile.TarInfo:
        current = posixpath.normpath(name)
        for _ in range(_MAX_LINK_HOPS):
            member = self._members.get(current)
            if member is None:
                break
            if member.isreg() and not member.issparse():
                return member
            folder = posixpath.dirname(current) if member.issym() else ""
            current = posixpath.normpath(posixpath.join(folder, member.linkname))
        raise InvalidInputError(f"{name[:120]!r} is missing, so the archive is incomplete: save it again.")

    def chunks(self, member: tarfile.TarInfo) -> Iterator[bytes]:
        for start in range(0, member.size, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, member.size - start)
            with self._lock:
                self._file.seek(member.offset_data + start)
                chunk = self._file.read(wanted)
            if len(chunk) < wanted:
                raise InvalidInputError("The archive is truncated: save the image again.")
            yield chunk

    def read(self, name: str, limit_bytes: int) -> bytes:
        member = self.find(name)
        if member.size > limit_bytes:
            raise InvalidInputError(f"{name[:120]!r} is over the limit of {limit_bytes} bytes.")
        return b"".join(self.chunks(member))

    def blob(self, descriptor: oci.Descriptor, name: str) -> Blob:
        member = self.find(name)
        if member.size != descriptor.size:
            raise InvalidInputError(f"{descriptor.digest} has the wrong size: save the image again.")
        return Blob(descriptor.digest, member.size, partial(self.chunks, member))


def _read_image(tar: _Tar, name: str | None) -> ImageArchive:
    if "manifest.json" in tar:
        # Docker 25+ writes both tables. Only index.json has other platforms than the saving machine's.
        archive, config = _read_docker_save(tar, name)
        if _is_default_platform(config) or not ("index.json" in tar and _layout_entries(tar)):
            return archive
        return _read_oci_layout(tar, name)
    if "index.json" in tar:
        return _read_oci_layout(tar, name)
    raise _not_an_image()


def _read_docker_save(tar: _Tar, name: str | None) -> tuple[ImageArchive, oci.ImageConfig]:
    try:
        saved = msgspec.json.decode(tar.read("manifest.json", oci.MAX_MANIFEST_BYTES), type=list[_SavedImage])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise _not_an_image() from None
    candidates = []
    for image in _pick([(image.repo_tags or [], image) for image in saved], name):
        data = tar.read(image.config, oci.MAX_CONFIG_BYTES)
        candidates.append((image, data, oci.parse_config(data)))
    _check_one_for_each_platform({data: (config.os, config.architecture) for _, data, config in candidates})
    image, data, config = max(candidates, key=lambda candidate: _is_default_platform(candidate[2]))
    paths = image.layers or []
    if len(paths) != len(config.diff_ids):
        raise InvalidInputError("Its layers do not match its config: save the image again.")
    layers = tuple(
        _describe(tar, path, diff_id) for path, diff_id in zip(paths, config.diff_ids, strict=True)
    )
    manifest = oci.Manifest(oci.Descriptor(oci.digest_of(data), len(data), oci.OCI_CONFIG), layers)
    return _assemble(tar, oci.encode_manifest(manifest), manifest, [image.config, *paths]), config


def _describe(tar: _Tar, path: str, diff_id: str) -> oci.Descriptor:
    member = tar.find(path)
    head = next(tar.chunks(member), b"")
    if not head.startswith((oci.GZIP_MAGIC, oci.ZSTD_MAGIC)):
        return oci.Descriptor(diff_id, member.size, oci.OCI_LAYER)
    found = hashlib.sha256()
    for chunk in tar.chunks(member):
        found.update(chunk)
    compression = "gzip" if head.startswith(oci.GZIP_MAGIC) else "zstd"
    return oci.Descriptor(f"sha256:{found.hexdigest()}", member.size, f"{oci.OCI_LAYER}+{compression}")


def _read_oci_layout(tar: _Tar, name: str | None) -> ImageArchive:
    index = oci.Index(tuple(_pick([(_names(entry), entry) for entry in _layout_entries(tar)], name)))
    _check_one_for_each_platform({entry.digest: entry.platform for entry in index.manifests})
    for _ in range(oci.MAX_INDEX_DEPTH + 1):
        entry = index.manifests[0] if len(index.manifests) == 1 else oci.choose_platform(index)
        if _blob_path(entry) not in tar and entry.platform:
            raise InvalidInputError(
                "It lacks its linux/amd64 image: pull with --platform linux/amd64 and save."
            )
        data = tar.read(_blob_path(entry), oci.MAX_MANIFEST_BYTES)
        if oci.digest_of(data) != entry.digest:
            raise InvalidInputError(f"Its copy of {entry.digest} is corrupt: save the image again.")
        document = oci.parse_manifest_or_index(data)
        if isinstance(document, oci.Manifest):
            return _assemble(
                tar, data, document, [_blob_path(b) for b in (document.config, *document.layers)]
            )
        index = document
    raise InvalidInputError(f"Its indexes are nested more than {oci.MAX_INDEX_DEPTH} deep.")


def _layout_entries(tar: _Tar) -> tuple[oci.Descriptor, ...]:
    index = oci.parse_manifest_or_index(tar.read("index.json", oci.MAX_MANIFEST_BYTES))
    if not isinstance(index, oci.Index):
        raise _not_an_image()
    return index.manifests


def _names(entry: oci.Descriptor) -> list[str]:
    annotations = entry.annotations or {}
    return [annotations[key] for key in _NAME_ANNOTATIONS if key in annotations]


def _assemble(tar: _Tar, data: bytes, manifest: oci.Manifest, paths: list[str]) -> ImageArchive:
    described = zip((manifest.config, *manifest.layers), paths, strict=True)
    blobs = {descriptor.digest: tar.blob(descriptor, path) for descriptor, path in described}
    return ImageArchive(data, list(blobs.values()))


def _pick(entries: Sequence[tuple[list[str], _T]], name: str | None) -> list[_T]:
    """The entries of the wanted image: one, or one for each platform."""
    if not entries:
        raise InvalidInputError("It holds no image: make one with `docker save -o FILE IMAGE`.")
    if all(names == entries[0][0] or entry == entries[0][1] for names, entry in entries):
        return [entry for _, entry in entries]
    if name is not None:
        wanted = _canonical(name.removeprefix(PUSHED_PREFIX))
        if found := [entry for names, entry in entries if wanted in map(_canonical, names)]:
            return found
        # An OCI layout may know an image by its tag alone.
        if found := [entry for names, entry in entries if names == [wanted.rpartition(":")[2]]]:
            return found
    held = ", ".join(dict.fromkeys(names[0] if names else "(unnamed)" for names, _ in entries))
    raise InvalidInputError(f"It holds several images ({held[:300]}): push under one of these names.")


def _check_one_for_each_platform(platforms: Mapping[_T, Hashable]) -> None:
    usable = [each for each in platforms.values() if each != oci.Platform("unknown", "unknown")]
    if len(set(usable)) < len(usable):
        raise InvalidInputError("It holds several images that no name tells apart: save just one.")


def _canonical(name: str) -> str:
    try:
        return str(parse_reference(name.removeprefix("localhost/")))  # Podman's prefix for local builds.
    except InvalidInputError:
        return name


def _blob_path(descriptor: oci.Descriptor) -> str:
    return "blobs/" + descriptor.digest.replace(":", "/")


def _is_default_platform(config: oci.ImageConfig) -> bool:
    return (config.os, config.architecture) == ("linux", "amd64")


def _not_an_image() -> InvalidInputError:
    return InvalidInputError(
        "It has no image manifest, so it is truncated, or plain files as `docker export` writes them: "
        "use `docker save -o FILE IMAGE`."
    )
