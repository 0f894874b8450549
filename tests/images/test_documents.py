import json

import pytest

from rvp.core import oci
from rvp.core.errors import InvalidInputError
from tests.support.images import TestImage, index_of, layer

IMAGE = TestImage([layer({"a": "1"})])
LAYER = json.loads(IMAGE.manifest)["layers"][0]


def changed(document: bytes, **fields) -> bytes:
    return json.dumps(json.loads(document) | fields).encode()


BAD_MANIFESTS = [
    (b"<html>", "not valid"),
    (b'{"schemaVersion": 2, "x": ' + b"[" * 100_000, "not valid"),
    (b" " * (oci.MAX_MANIFEST_BYTES + 1), "over the limit"),
    (index_of([IMAGE]), "an index"),
    (changed(IMAGE.manifest, schemaVersion=1), "schema version 1"),
    (changed(IMAGE.manifest, manifests=[]), "neither"),
    (changed(IMAGE.manifest, config=LAYER), "not a container image"),
    (changed(IMAGE.manifest, layers=[LAYER] * (oci.MAX_LAYERS + 1)), "257 layers"),
    (changed(IMAGE.manifest, layers=[LAYER | {"digest": "sha256:../../x"}]), "not a digest"),
    (changed(IMAGE.manifest, layers=[LAYER | {"size": -1}]), "not valid"),
    (changed(IMAGE.manifest, layers=[LAYER, LAYER | {"size": 1}]), "two sizes"),
    (changed(IMAGE.manifest, layers=[LAYER | {"mediaType": f"{oci.OCI_LAYER}+encrypted"}]), "not supported"),
]


@pytest.mark.parametrize(("data", "cause"), BAD_MANIFESTS, ids=[cause for _, cause in BAD_MANIFESTS])
def test_a_bad_manifest_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidInputError, match=cause):
        oci.parse_manifest(data)


def test_nulls_in_a_config_mean_nothing_is_set():
    nulls = dict.fromkeys(["Entrypoint", "Cmd", "Env", "WorkingDir", "User"])
    expected = oci.ImageConfig("amd64", "linux", tuple(IMAGE.diff_ids))
    assert oci.parse_config(changed(IMAGE.config, config=nulls)) == expected
    assert oci.parse_config(changed(IMAGE.config, config=None)) == expected


def test_a_command_that_no_kernel_could_take_is_refused():
    with pytest.raises(InvalidInputError, match="NUL"):
        oci.parse_config(changed(IMAGE.config, config={"Cmd": ["a\0b"]}))


def test_a_config_must_list_as_many_layers_as_its_manifest():
    manifest = oci.parse_manifest(changed(IMAGE.manifest, layers=[LAYER, LAYER]))
    with pytest.raises(InvalidInputError, match="2 layers and the config 1"):
        oci.check_image(manifest, oci.parse_config(IMAGE.config))


def test_the_plainest_variant_of_the_platform_is_chosen():
    platforms = [("unknown", "unknown"), ("amd64", "windows"), ("amd64", "linux", "v3"), ("amd64", "linux")]
    entries = tuple(oci.Descriptor(LAYER["digest"], 1, platform=oci.Platform(*each)) for each in platforms)
    assert oci.choose_platform(oci.Index(entries)) is entries[3]
    with pytest.raises(InvalidInputError, match="'windows/amd64', not linux/amd64"):
        oci.choose_platform(oci.Index(entries[:2]))
