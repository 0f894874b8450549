import gzip
import json
import random
import subprocess
import sys
import tracemalloc

import pytest

from rvp.core import oci
from rvp.core.errors import InvalidInputError
from rvp.sdk.image_archive import open_archive
from tests.support.images import TestImage, descriptor, digest, index_of, layer, oci_layout, symlink

FIRST, SECOND = layer({"a": random.Random(1).randbytes(50_000)}), layer({"b": "2"})
IMAGE = TestImage([FIRST, SECOND, FIRST], {"Cmd": ["b"]})
OTHER = TestImage([SECOND])
ARM = TestImage([FIRST], architecture="arm64")


def read(path, name=None) -> tuple[oci.ImageConfig, list[bytes]]:
    """The config and the decompressed layers, once the blobs are seen to be what the manifest lists."""
    with open_archive(path, name) as archive:
        manifest = oci.parse_manifest(archive.manifest)
        blobs = {blob.digest: b"".join(blob.chunks()) for blob in archive.blobs}
        assert [b"".join(blob.chunks()) for blob in archive.blobs] == list(blobs.values())
        listed = {(each.digest, each.size) for each in (manifest.config, *manifest.layers)}
        assert listed == {(blob.digest, blob.size) for blob in archive.blobs}
        assert listed == {(digest(data), len(data)) for data in blobs.values()}
    layers = [
        gzip.decompress(blobs[each.digest]) if each.media_type.endswith("gzip") else blobs[each.digest]
        for each in manifest.layers
    ]
    return oci.parse_config(blobs[manifest.config.digest]), layers


def write(tmp_path, members):
    (tmp_path / "image.tar").write_bytes(layer(members))
    return tmp_path / "image.tar"


def saved(image, tag):
    def path(name):
        return f"blobs/sha256/{name[7:]}"

    return {
        "Config": path(digest(image.config)),
        "RepoTags": [tag],
        "Layers": [*map(path, image.layer_digests)],
    }


@pytest.mark.parametrize("kind", ["docker-archive", "oci-archive"])
def test_skopeos_archives_are_read_plain_or_gzipped(tmp_path, kind):
    source, path = IMAGE.write_oci_archive(tmp_path / "source.tar"), tmp_path / "image.tar"
    command = ["skopeo", "--insecure-policy", "copy", "-q", f"oci-archive:{source}", f"{kind}:{path}:app:1"]
    subprocess.run(command, check=True)
    (tmp_path / "image.tgz").write_bytes(gzip.compress(path.read_bytes()))
    for each in (path, tmp_path / "image.tgz"):
        config, layers = read(each)
        assert (config.cmd, layers) == (("b",), IMAGE.layers)


def test_a_repeated_layer_that_is_a_symlink_is_followed(tmp_path):
    assert read(IMAGE.write_docker_archive(tmp_path / "image.tar"))[1] == IMAGE.layers


def test_an_oci_archive_keeps_its_manifest_and_so_its_digest(tmp_path):
    with open_archive(IMAGE.write_oci_archive(tmp_path / "image.tar")) as archive:
        assert archive.manifest == IMAGE.manifest


@pytest.mark.parametrize("table", ["manifest.json", "index.json"])
def test_one_of_several_images_is_picked_by_name(tmp_path, table):
    images = {"app:1": IMAGE, "docker.io/library/other:latest": OTHER}
    entries = [
        descriptor(image.manifest, oci.OCI_MANIFEST) | {"annotations": {"io.containerd.image.name": name}}
        for name, image in images.items()
    ]
    members = oci_layout(entries, [*IMAGE.blobs.values(), *OTHER.blobs.values()])
    if table == "manifest.json":
        members[table] = json.dumps([saved(image, name) for name, image in images.items()])
    path = write(tmp_path, members)
    assert read(path, "app:1")[1] == IMAGE.layers
    assert read(path, "other")[1] == OTHER.layers
    for name in (None, "app:2"):
        with pytest.raises(InvalidInputError, match=r"several images \(app:1, .*other"):
            read(path, name)


def test_several_images_without_names_are_not_guessed_between(tmp_path):
    entries = [descriptor(image.manifest, oci.OCI_MANIFEST) for image in (IMAGE, OTHER)]
    layout = oci_layout(entries, [*IMAGE.blobs.values(), *OTHER.blobs.values()])
    table = json.dumps([saved(image, "") | {"RepoTags": None} for image in (IMAGE, OTHER)])
    for members in (layout, layout | {"manifest.json": table}):
        with pytest.raises(InvalidInputError, match="save just one"):
            read(write(tmp_path, members), "app")


def test_amd64_is_picked_from_an_archive_saved_on_an_arm_machine(tmp_path):
    index = index_of([ARM, IMAGE])
    entries, table = [descriptor(index, oci.OCI_INDEX)], {"manifest.json": json.dumps([saved(ARM, "app:1")])}
    whole = oci_layout(entries, [index, *ARM.blobs.values(), *IMAGE.blobs.values()])
    assert read(write(tmp_path, whole | table))[1] == IMAGE.layers
    with pytest.raises(InvalidInputError, match="--platform linux/amd64"):
        read(write(tmp_path, oci_layout(entries, [index, *ARM.blobs.values()]) | table))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "Not a tar archive"),
        (lambda data: b"FROM python\n" * 100, "Not a tar archive"),
        (lambda data: data[:20_000], "truncated"),
        (lambda data: gzip.compress(data)[:20_000], "truncated"),
        (lambda data: layer({"bin/sh": "x", ".dockerenv": ""}), "docker export"),
        (lambda data: layer({"manifest.json": '{"name": "a web app"}'}), "docker export"),
        (lambda data: layer({"manifest.json": symlink("manifest.json")}), "missing"),
        (lambda data: data[:20_000] + b"flipped!" + data[20_008:], "corrupt"),
    ],
)
def test_a_bad_archive_is_refused_with_its_cause(tmp_path, damage, cause):
    path = IMAGE.write_docker_archive(tmp_path / "image.tar")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InvalidInputError, match=cause):
        read(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidInputError, match=r"Cannot read .*absent\.tar: No such file"):
        read(tmp_path / "absent.tar")


def test_memory_does_not_grow_with_the_archive(tmp_path):
    path = TestImage([layer({"big": bytes(40 * 1024**2)})]).write_docker_archive(tmp_path / "image.tar")
    path.write_bytes(gzip.compress(path.read_bytes(), 1))
    tracemalloc.start()
    try:
        with open_archive(path) as archive:
            total_bytes = sum(len(chunk) for blob in archive.blobs for chunk in blob.chunks())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < total_bytes / 4


def test_it_needs_nothing_that_windows_lacks():
    code = "import sys; sys.modules.update(fcntl=None, resource=None, pwd=None, grp=None, yara_x=None)\n"
    result = subprocess.run(
        [sys.executable, "-c", code + "import rvp.sdk.image_archive"], capture_output=True
    )
    assert result.returncode == 0, result.stderr
