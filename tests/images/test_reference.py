import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rvp.core.errors import InvalidInputError
from rvp.core.image_reference import ImageReference, normalise_registry, parse_reference

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("python", ("docker.io", "library/python", "latest", None)),
        ("python:3.12-slim", ("docker.io", "library/python", "3.12-slim", None)),
        ("reg.test:5000/a/b", ("reg.test:5000", "a/b", "latest", None)),
        (f"a/b@{DIGEST}", ("docker.io", "a/b", None, DIGEST)),
        (f"a/b:V1@{DIGEST}", ("docker.io", "a/b", "V1", DIGEST)),
        ("localhost/a", ("localhost", "a", "latest", None)),
        ("localhost:5000", ("docker.io", "library/localhost", "5000", None)),
        ("[::1]:5000/a__b/c--d", ("[::1]:5000", "a__b/c--d", "latest", None)),
        ("INDEX.Docker.io.:443/python", ("docker.io", "library/python", "latest", None)),
        ("intranet:443/a", ("intranet", "a", "latest", None)),
        ("rvp://team.x/app", ("", "team.x/app", "latest", None)),
        (f"rvp://app@{DIGEST}", ("", "app", None, DIGEST)),
    ],
)
def test_names_are_read_as_docker_reads_them(text, parts):
    reference = parse_reference(text)
    assert reference == ImageReference(*parts)
    assert reference.is_pushed == text.startswith("rvp://")
    assert parse_reference(str(reference)) == reference


@pytest.mark.parametrize(
    "text",
    [
        *("", " a", "a\n", "Python", "a:", "a@", "a//b", "a/../b", "/a", "a/", "rvp://", "a:b:c", "a?b", "é"),
        *("https://reg.test/a", "reg.test:0/a", "reg.test:65536/a", "u@reg.test/a", "reg..test/a"),
        *("0x7f.1/a", "127.1/a", "127.0.0.01/a", "2130706433:5000/a", "\u212aey.test/a"),
        *(
            "a@sha256:abc",
            f"a@{DIGEST.upper()}",
            "a@md5:" + "0" * 32,
            "a" * 256,
            "a:" + "t" * 129,
            "a" * 2000,
        ),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_name_gets_a_short_error(text):
    with pytest.raises(InvalidInputError) as caught:
        parse_reference(text)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        ("reg.test", ["REG.Test", "reg.test.", "reg.test:443", "reg.test.:0443", "https://reg.test/"]),
        ("reg.test:5000", ["reg.test.:05000"]),
        ("docker.io", ["index.docker.io", "registry-1.docker.io", "https://index.docker.io/v1/"]),
        ("[2001:db8::1]", ["[2001:DB8:0::0001]:443"]),
        ("192.0.2.1", ["[::ffff:192.0.2.1]", "192.0.2.1."]),
    ],
)
def test_a_registry_has_one_spelling(canonical, spellings):
    assert {normalise_registry(text) for text in spellings} == {canonical}


@settings(deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(["a", "B", "1", ".", "/", ":", "443", "-", "localhost", "rvp://", f"@{DIGEST}"]))
)
def test_whatever_is_accepted_reads_back_the_same(pieces):
    try:
        reference = parse_reference("".join(pieces))
    except InvalidInputError:
        return
    assert parse_reference(str(reference)) == reference
