"""The main job, through real processes: the command, the server, PostgreSQL, a registry and each runtime."""

import json
import math
import os
from decimal import Decimal

import pytest

from tests.support.images import TestImage, busybox_layer, layer
from tests.support.platform import SMALL, SMALL_FLAGS, running_dev

MICRO = Decimal("0.000001")


@pytest.fixture(scope="module", params=["gvisor", "container"])
def tier(request):
    return request.param


@pytest.fixture(scope="module")
def dev(tier, tmp_path_factory):
    # Dear enough for a fraction of a second to cost thousands of units, so that the split means something.
    flags = ("--agents=1", f"--isolation={tier}", "--increment=second")
    with running_dev(tmp_path_factory.mktemp("paid job"), *flags, env={"RVP_CORE_PRICE": "37.77"}) as running:
        yield running
        running.assert_sound()
        assert "Traceback" not in running.daemon.said()


def books(dev):
    return dev.client("admin").admin.audit().books


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (3, "failed")])
def test_a_job_runs_and_its_charge_is_the_earning_plus_the_platforms_share(dev, tier, busybox, code, state):
    before, earned_before = books(dev), dev.client("provider").earnings().total
    script = f"echo out; echo err >&2; sleep 1; exit {code}"

    done = dev.rvp("run", *SMALL_FLAGS, "--name=paid", busybox, "sh", "-c", script)

    assert (done.returncode, done.stdout) == (code, "out\n")
    assert "err" in done.stderr.splitlines()
    job = dev.json("job", "show", dev.json("job", "ls")[0]["id"])
    assert (job["name"], job["state"], job["reason"], job["exit_code"]) == ("paid", state, "exited", code)
    [attempt] = [attempt for attempt in job["attempts"] if attempt["reason"] != "withdrawn"]
    assert attempt["isolation"] == tier
    assert attempt["machine_id"] in dev.agents
    assert attempt["run_seconds"] > 0
    assert job["billed_seconds"] == math.ceil(attempt["run_seconds"])

    price = Decimal(attempt["price_per_hour"])
    assert price == Decimal("37.77") / 4 + Decimal("0.002") / 4
    exact = (price * Decimal(str(attempt["run_seconds"])) / 3600).quantize(MICRO, "ROUND_UP")
    charge = (price * int(job["billed_seconds"]) / 3600).quantize(MICRO, "ROUND_UP")
    fee = (exact * Decimal("0.15")).quantize(MICRO, "ROUND_DOWN")
    moved = {book: amount - before[book] for book, amount in books(dev).items()}
    assert moved == {
        "funds": -charge,
        "earnings": exact - fee,
        "fees": fee,
        "rounding": charge - exact,
        "outside": 0,
    }
    assert Decimal(job["cost"]) == charge
    assert Decimal(dev.json("earnings", who="provider")["total"]) == earned_before + exact - fee
    balance = dev.json("balance")
    assert (Decimal(balance["available"]), Decimal(balance["held"])) == (before["funds"] - charge, 0)


def test_the_job_is_in_the_sandbox_that_the_attempt_names(dev, tier, busybox):
    script = "uname -r; echo $$; echo $RVP_JOB_ID $RVP_ATTEMPT $RVP_TASK_INDEX $RVP_GPU_COUNT"
    job = dev.client().run(busybox, ["sh", "-c", script], **SMALL)

    kernel, pid, variables = job.logs(follow=True)

    assert (kernel == os.uname().release) == (tier == "container")
    assert pid == "1"
    assert variables == f"{job.id} {len(job.wait().attempts)} 0 0"


def test_a_log_arrives_live_whole_and_in_order(dev, busybox):
    script = "trap 'seq 200001 200056; exit' TERM; seq 200000; sleep 1000 & wait"
    job = dev.client().run(busybox, ["sh", "-c", script], **SMALL | {"cpus": 1})
    lines = []
    for line in job.logs(follow=True):
        lines.append(line)
        if line == "200000":
            assert job.refresh().ended_at is None
            job.cancel()

    assert lines == [str(number) for number in range(1, 200_057)]
    assert list(job.logs()) == lines
    assert (job.wait().state, job.wait().reason) == ("cancelled", "cancelled")


def test_output_is_passed_byte_for_byte(dev, busybox):
    done = dev.rvp("run", *SMALL_FLAGS, busybox, "printf", r"\377\000caf\303\251 no newline")
    assert done.stdout.encode(errors="surrogateescape") == b"\xff\x00caf\xc3\xa9 no newline"


def test_the_images_defaults_and_the_flags_combine_as_under_docker(dev, registry):
    config = {
        "Entrypoint": ["sh", "-c"],
        "Cmd": ["echo $(id -u) $PWD $A"],
        "Env": ["A=image"],
        "WorkingDir": "/app",
        "User": "1000",
    }
    image = TestImage([busybox_layer()], config, "zstd").push(registry, "defaults")

    def output(*arguments):
        return dev.rvp("run", *SMALL_FLAGS, *arguments).stdout

    assert output(image) == "1000 /app image\n"
    assert output("-u", "0", "-w", "/tmp", "-e", "A=x y", image) == "0 /tmp x y\n"
    assert output(image, "echo ok > /outputs/file && cat /outputs/file") == "ok\n"
    assert output("--entrypoint", "echo", image) == "\n"


def test_a_pushed_image_runs_even_if_it_is_removed_at_once(dev, tmp_path):
    layers = [busybox_layer(), layer({"foo/old": "old"}), layer({"foo/.wh..wh..opq": "", "foo/new": "new"})]
    archive = TestImage(layers).write_oci_archive(tmp_path / "image.tar")
    assert dev.json("image", "push", "mine:v1", "--file", archive)["reference"] == "rvp://mine:v1"

    job = dev.client().run("rvp://mine:v1", ["ls", "/foo"], **SMALL)
    dev.client().remove_image("mine:v1")

    assert list(job.logs(follow=True)) == ["new"]


def test_running_out_of_memory_is_named_and_final(dev, busybox):
    job = dev.client().run(busybox, ["tail", "/dev/zero"], **SMALL | {"cpus": 1, "memory": "128MB"}).wait()
    assert (job.state, job.reason, job.exit_code) == ("failed", "out_of_memory", 137)
    assert [attempt.reason for attempt in job.attempts].count("out_of_memory") == 1


STOPS_POLITELY = ["sh", "-c", "trap 'exit 0' TERM; sleep 1000 & wait"]


def test_a_job_that_quits_cleanly_at_its_timeout_has_still_timed_out(dev, busybox):
    done = dev.rvp("run", *SMALL_FLAGS, "--timeout=2s", "--json", busybox, *STOPS_POLITELY)
    job = json.loads(done.stdout)
    assert (done.returncode, job["state"], job["reason"]) == (125, "failed", "timed_out")


def test_a_job_stops_within_its_budget(dev, busybox):
    job = dev.client().run(busybox, STOPS_POLITELY, budget="0.006", **SMALL).wait()
    assert (job.state, job.reason) == ("failed", "budget_exhausted")
    assert 0 < job.cost <= Decimal("0.006")


def corrupt_image(registry, tier):
    image = TestImage([busybox_layer(), layer({"data": tier * 1000})])
    reference = image.push(registry, f"corrupt-{tier}")
    stored = registry.blob_path(image.layer_digests[1])
    stored.write_bytes(stored.read_bytes()[::-1])
    return reference


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["{registry}/no/such:image"], 125, "no/such:image"),
        (["{corrupt}"], 125, "digest"),
        (["rvp://never-pushed"], 125, "rvp image push"),
        (["Not An Image"], 125, "image"),
        (["--memory=16", "{busybox}"], 125, "unit"),
        (["--budget=0.000001", "{busybox}"], 125, "budget"),
        (["--cpus=1", "--max-price=1", "{busybox}"], 125, "max_price"),
        (["--region=atlantis", "{busybox}"], 125, "atlantis"),
        (["{busybox}", "no-such-program"], 127, "no-such-program"),
        (["{busybox}", "/etc/passwd"], 126, "/etc/passwd"),
        (["-u", "nobody-here", "{busybox}"], 125, "nobody-here"),
    ],
)
def test_bad_input_is_explained_and_moves_no_money(
    dev, tier, registry, busybox, arguments, status, complaint
):
    names = {"registry": registry.host, "busybox": busybox}
    if "{corrupt}" in arguments:
        names["corrupt"] = corrupt_image(registry, tier)
    before = books(dev)

    done = dev.rvp("run", *SMALL_FLAGS, *(argument.format(**names) for argument in arguments))

    assert (done.returncode, done.stdout) == (status, "")
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
    assert books(dev) == before
    assert dev.client().balance().held == 0
