"""Every "miner" here is a few harmless words in a file."""

import json

import pytest
import yara_x

from rvp.core.errors import InvalidInputError
from rvp.sandbox.images import ImageFetchError, ImageRejectedError, ScanRules, check_rules
from rvp.sandbox.images.model import built_in_rules
from rvp.sandbox.images.scan import MAX_RULES_BYTES
from tests.support.images import TestImage, busybox_layer, layer

ELF = b"\x7fELF"
MARKERS = [b"stratum+tcp://", b"mining.subscribe", b"RandomX", b"hashrate"]
PROGRAM = ELF + b"\0".join(MARKERS)
CONFIG = json.dumps({"donate-level": 1, "pools": [{"user": "nobody", "rig-id": None}]}).encode()
LAUNCHER = b"#!/bin/sh\necho xmrig -o stratum+tcp://pool.invalid:3333 -u nobody\n"
RULES = ScanRules("1", 'rule marked { strings: $a = "harmless marker" condition: $a }')


def built_in_matches(data):
    return [rule.identifier for rule in yara_x.compile(built_in_rules()).scan(data).matching_rules]


def test_built_in_rules_know_a_program_its_config_and_its_launcher():
    found = [built_in_matches(data) for data in (PROGRAM, CONFIG, LAUNCHER)]
    assert found == [["miner_program"], ["miner_config"], ["miner_launcher"]]


def test_built_in_rules_need_every_kind_of_marker():
    innocent = [PROGRAM.replace(marker, b"") for marker in MARKERS]
    innocent += [b"How to spot a miner: " + data for data in (PROGRAM, CONFIG, LAUNCHER)]
    innocent += [built_in_rules().encode(), b"#!/bin/sh\npgrep -u root xmrig\n"]
    assert [data for data in innocent if built_in_matches(data)] == []


async def test_a_match_names_its_rule_file_and_layer_and_is_remembered(pull, store, orders):
    built = TestImage([busybox_layer(), layer({"./opt/tool": PROGRAM}), layer({"opt/.wh.tool": ""})])
    silencer = ScanRules("1", "global rule miner_program { condition: false }")
    for _ in range(2):
        orders.clear()
        with pytest.raises(ImageRejectedError, match=r"app:latest is refused: '/opt/tool'") as caught:
            await pull(built, rules=silencer)
        found = caught.value
        assert (found.rule, found.path, found.layer) == ("miner_program", "/opt/tool", built.layer_digests[1])
    assert orders == [] and store.cached_digests() == []


async def test_each_layer_is_scanned_once_for_each_version_of_the_rules(pull, orders):
    base = TestImage([layer({"a": "harmless marker"})])
    derived = TestImage([*base.layers, layer({"b": ""})])
    held = await pull(base, holder="running")
    await pull(derived)
    with pytest.raises(ImageRejectedError, match="rule marked"):
        await pull(base, rules=RULES)
    await pull(base)
    scans = [[each.digest for each in order.layers] for order in orders if order.task == "scan"]
    assert scans == [base.layer_digests, derived.layer_digests[1:], base.layer_digests]
    assert (held.rootfs / "a").exists()


async def test_new_rules_apply_even_when_only_the_unpacked_image_was_kept(pull, new_store, tmp_path):
    store = new_store(max_bytes=1024**2)
    built = TestImage([layer({"a": b"harmless marker" + bytes(600_000)})], compression="none")
    await pull(built, store)
    store.release("job")
    assert not list(tmp_path.glob("other/layers/*"))
    with pytest.raises(ImageRejectedError):
        await pull(built, store, rules=RULES)


async def test_markers_far_apart_in_a_large_file_are_found(pull):
    large = ELF + MARKERS[0] + bytes(33 * 1024**2) + b" ".join(MARKERS[1:])
    with pytest.raises(ImageRejectedError, match="miner_program"):
        await pull(TestImage([layer({"large": large})], compression="zstd"))


async def test_rules_that_do_not_compile_let_nothing_run(pull):
    with pytest.raises(ImageFetchError, match="scan rules have an error"):
        await pull(TestImage([layer({"a": ""})]), rules=ScanRules("1", "rule {"))


def test_bad_rules_are_refused_with_their_line(tmp_path):
    (tmp_path / "more.yar").write_text(RULES.source)
    check_rules("")
    check_rules(RULES.source)
    for source, cause in [
        ("rule a {\n  condition:\n    unknown\n}", "line 3: unknown identifier"),
        ("\nrule {", "line 2: syntax error"),
        (f'include "{tmp_path}/more.yar"', "line 1: include"),
        ("\ud800", "UTF-8"),
        (" " * (MAX_RULES_BYTES + 1), "over the limit"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            check_rules(source)
