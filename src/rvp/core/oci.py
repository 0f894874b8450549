"""The JSON documents that describe an image, in their OCI and Docker forms."""

import hashlib
from typing import Annotated, TypeVar

import msgspec

from rvp.core.errors import InvalidInputError
from rvp.core.image_reference import check_digest

MAX_MANIFEST_BYTES = 1024**2
MAX_CONFIG_BYTES = 4 * 1024**2
MAX_LAYERS = 256
MAX_INDEX_DEPTH = 3
MAX_BLOB_BYTES = 1024**4

OCI_INDEX = "application/vnd.oci.image.index.v1+json"
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_CONFIG = "application/vnd.oci.image.config.v1+json"
OCI_LAYER = "application/vnd.oci.image.layer.v1.tar"
DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_CONFIG = "application/vnd.docker.container.image.v1+json"
DOCKER_LAYER = "application/vnd.docker.image.rootfs.diff.tar"

GZIP_MAGIC = b"\x1f\x8b\x08"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_LAYER_TYPES = frozenset(
    {OCI_LAYER, f"{OCI_LAYER}+gzip", f"{OCI_LAYER}+zstd"}
    | {DOCKER_LAYER, f"{DOCKER_LAYER}.gzip", f"{DOCKER_LAYER}.zstd"}
)

_T = TypeVar("_T")


class Platform(msgspec.Struct, frozen=True, omit_defaults=True):
    architecture: str = ""
    os: str = ""
    variant: str = ""


class Descriptor(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    digest: str
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOB_BYTES)]
    media_type: str = ""
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(msgspec.Struct, frozen=True):
    config: Descriptor
    layers: tuple[Descriptor, ...]


class Index(msgspec.Struct, frozen=True):
    manifests: tuple[Descriptor, ...]


class ImageConfig(msgspec.Struct, frozen=True):
    architecture: str
    os: str
    diff_ids: tuple[str, ...]  # Of each layer once it is decompressed.
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    workdir: str = ""
    user: str = ""
    stop_signal: str = ""


# Go writes null for an empty list or object, so nearly every field on the wire may be None.
class _Document(msgspec.Struct, rename="camel"):
    schema_version: int
    config: Descriptor | None = None
    layers: tuple[Descriptor, ...] | None = None
    manifests: tuple[Descriptor, ...] | None = None


class _Process(msgspec.Struct, rename="pascal"):
    entrypoint: tuple[str, ...] | str | None = None
    cmd: tuple[str, ...] | str | None = None
    env: tuple[str, ...] | None = None
    working_dir: str | None = None
    user: str | None = None
    stop_signal: str | None = None


class _RootFs(msgspec.Struct):
    diff_ids: tuple[str, ...] | None = None


class _Config(msgspec.Struct):
    architecture: str
    os: str
    rootfs: _RootFs
    config: _Process | None = None


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def parse_manifest_or_index(data: bytes) -> Manifest | Index:
    document = _decode(data, _Document, "manifest", MAX_MANIFEST_BYTES)
    if document.schema_version != 2:
        raise InvalidInputError(
            f"The manifest has schema version {document.schema_version}: push it with a current Docker."
        )
    if document.config is None and document.layers is None:
        for entry in document.manifests or ():
            check_digest(entry.digest)
        return Index(document.manifests or ())
    if document.config is None or document.manifests is not None:
        raise InvalidInputError("The manifest is neither one image nor an index of images: rebuild it.")
    return _checked(Manifest(document.config, document.layers or ()))


def parse_manifest(data: bytes) -> Manifest:
    document = parse_manifest_or_index(data)
    if isinstance(document, Index):
        raise InvalidInputError("This is an index of images: send the manifest of one platform.")
    return document


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.encode(
        {"schemaVersion": 2, "mediaType": OCI_MANIFEST, "config": manifest.config, "layers": manifest.layers}
    )


def parse_config(data: bytes) -> ImageConfig:
    raw = _decode(data, _Config, "image config", MAX_CONFIG_BYTES)
    diff_ids = raw.rootfs.diff_ids or ()
    _check_layer_count(len(diff_ids))
    process = raw.config or _Process()
    config = ImageConfig(
        architecture=raw.architecture,
        os=raw.os,
        diff_ids=tuple(map(check_digest, diff_ids)),
        entrypoint=_words(process.entrypoint),
        cmd=_words(process.cmd),
        env=process.env or (),
        workdir=process.working_dir or "",
        user=process.user or "",
        stop_signal=process.stop_signal or "",
    )
    if any(
        "\0" in text for text in (*config.entrypoint, *config.cmd, *config.env, config.workdir, config.user)
    ):
        raise InvalidInputError("The image config has a NUL byte in its command or variables: rebuild it.")
    return config


def check_image(manifest: Manifest, config: ImageConfig, architecture: str = "amd64") -> None:
    """Refuse a config that does not belong to its manifest, or an image for another platform."""
    if (config.os, config.architecture) != ("linux", architecture):
        raise _wrong_platform([f"{config.os}/{config.architecture}"], architecture)
    if len(config.diff_ids) != len(manifest.layers):
        raise InvalidInputError(
            f"The manifest has {len(manifest.layers)} layers and the config {len(config.diff_ids)}: "
            "rebuild the image."
        )


def choose_platform(index: Index, architecture: str = "amd64") -> Descriptor:
    """The entry for Linux on this architecture. The plainest variant wins, as it runs on every processor."""
    stated = [(entry.platform, entry) for entry in index.manifests if entry.platform]
    fitting = [pair for pair in stated if (pair[0].os, pair[0].architecture) == ("linux", architecture)]
    if fitting:
        return min(fitting, key=lambda pair: pair[0].variant)[1]
    for entry in index.manifests:
        if entry.platform is None:
            return entry
    offered = {f"{platform.os}/{platform.architecture}" for platform, _ in stated} - {"unknown/unknown"}
    raise _wrong_platform(sorted(offered), architecture)


def _checked(manifest: Manifest) -> Manifest:
    _check_layer_count(len(manifest.layers))
    if manifest.config.media_type not in (OCI_CONFIG, DOCKER_CONFIG):
        raise InvalidInputError(
            f"This is not a container image: its config is of type {manifest.config.media_type[:80]!r}."
        )
    if manifest.config.size > MAX_CONFIG_BYTES:
        raise InvalidInputError(f"The image config is over the limit of {MAX_CONFIG_BYTES} bytes.")
    sizes: dict[str, int] = {}
    for blob in (manifest.config, *manifest.layers):
        if sizes.setdefault(check_digest(blob.digest), blob.size) != blob.size:
            raise InvalidInputError(f"The manifest gives two sizes for {blob.digest}: rebuild the image.")
    for layer in manifest.layers:
        if layer.media_type not in _LAYER_TYPES:
            raise InvalidInputError(
                f"Layers of type {layer.media_type[:80]!r} are not supported: use plain, gzip or zstd tar."
            )
    return manifest


def _check_layer_count(count: int) -> None:
    if count > MAX_LAYERS:
        raise InvalidInputError(f"The image has {count} layers, over the limit of {MAX_LAYERS}: merge some.")


def _words(value: tuple[str, ...] | str | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value or ()


def _wrong_platform(offered: list[str], architecture: str) -> InvalidInputError:
    found = repr(", ".join(offered)[:200]) if offered else "no platform"
    return InvalidInputError(
        f"The image is for {found}, not linux/{architecture}: build it with --platform linux/{architecture}."
    )


def _decode(data: bytes, kind: type[_T], what: str, limit_bytes: int) -> _T:
    if len(data) > limit_bytes:
        raise InvalidInputError(f"The {what} is over the limit of {limit_bytes} bytes.")
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInputError(f"The {what} is not valid ({str(error)[:200]}): rebuild the image.") from None
