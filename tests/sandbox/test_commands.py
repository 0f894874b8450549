"""ENTRYPOINT, CMD, ENV, WORKDIR and USER behave as under `docker run`, whatever the image holds."""

import os
import shutil

import pytest

from rvp.core.kinds import Isolation
from rvp.sandbox.jobtree import JobTree
from rvp.sandbox.process import DEFAULT_PATH, MAX_STRING_BYTES, plan_process
from rvp.sandbox.spec import Command, ImageDefaults, StartError
from rvp.sandbox.users import MAX_ACCOUNT_FILE_BYTES, User, find_user
from tests.sandbox.traces import until_no_traces
from tests.support.sandboxes import job, run

IMAGE = ImageDefaults(entrypoint=("echo", "entry"), cmd=("cmd",))


@pytest.mark.parametrize(
    ("command", "args"),
    [
        (Command(), ("echo", "entry", "cmd")),
        (Command(args=()), ("echo", "entry", "cmd")),
        (Command(args=("mine",)), ("echo", "entry", "mine")),
        (Command(entrypoint=("sh",)), ("sh",)),
        (Command(entrypoint=("sh",), args=("-x",)), ("sh", "-x")),
        (Command(entrypoint=("",), args=("ls",)), ("ls",)),
        (Command(entrypoint=(), args=("ls",)), ("ls",)),
    ],
)
def test_arguments_replace_cmd_and_an_entrypoint_drops_both(rootfs, command, args):
    assert plan_process(JobTree(rootfs), IMAGE, command, "name").args == args


@pytest.mark.parametrize(
    ("wanted", "user"),
    [
        ("", User(0, 0, (0,), "/root")),
        ("app", User(1000, 1000, (1000, 44), "/home/app")),
        ("1000", User(1000, 1000, (1000, 44), "/home/app")),
        ("app:staff", User(1000, 50, (50,), "/home/app")),
        ("1234", User(1234, 0, (0,), "/")),
        ("1234:77", User(1234, 77, (77,), "/")),
        (":staff", User(0, 50, (50,), "/root")),
    ],
)
def test_users_and_groups_come_from_the_images_files(rootfs, wanted, user):
    assert find_user(JobTree(rootfs), wanted) == user


@pytest.mark.parametrize(
    ("name", "number"), [("", 15), ("SIGINT", 2), ("quit", 3), ("10", 10), ("RTMIN+3", 37)]
)
def test_stop_signals_are_read_by_name_or_number(rootfs, name, number):
    image = ImageDefaults(cmd=("true",), stop_signal=name)
    assert plan_process(JobTree(rootfs), image, Command(), "name").stop_signal == number


async def test_the_images_defaults_run(host, tier, rootfs):
    image = ImageDefaults(("sh", "-c"), ("echo $A $(pwd) $(id -un)",), ("A=x=y",), "/new/folder", "app")
    assert (await run(host, job(rootfs, tier, args=None, image=image))).text == "x=y /new/folder app"


async def test_an_entrypoint_drops_the_images_entrypoint_and_cmd(host, tier, rootfs):
    assert (await run(host, job(rootfs, tier, image=IMAGE, entrypoint=("echo",), args=None))).stdout == b"\n"


async def test_the_environment_is_the_defaults_then_the_images_then_the_renters(host, tier, rootfs):
    image = ImageDefaults(env=("A=image", "B=image", "NO_VALUE"))
    spec = job(rootfs, tier, args=("env",), image=image, env={"B": "x y", "EMPTY": "", "ЮНИКОД": "да"})
    seen = dict(line.split("=", 1) for line in (await run(host, spec)).text.splitlines())
    defaults = {"PATH": DEFAULT_PATH, "HOSTNAME": spec.id, "HOME": "/root"}
    assert seen == defaults | {"A": "image", "B": "x y", "EMPTY": "", "ЮНИКОД": "да"}


async def test_only_a_large_gvisor_job_keeps_freed_memory_and_it_may_opt_out(host, tier, rootfs):
    async def tunables(**changes):
        spec = job(rootfs, tier, "echo $GLIBC_TUNABLES", memory_bytes=1024**3, **changes)
        return (await run(host, spec)).text

    assert ("trim_threshold" in await tunables()) == (tier is Isolation.GVISOR)
    assert await tunables(image=ImageDefaults(env=("GLIBC_TUNABLES=own",))) == "own"
    assert await tunables(env={"GLIBC_TUNABLES": ""}) == ""


@pytest.mark.parametrize(
    ("user", "ids"), [("1000", "1000 1000 44"), ("1000660000:70000", "1000660000 70000")]
)
async def test_any_user_can_write_the_scratch_folders_and_its_streams(host, tier, rootfs, user, ids):
    script = """
        set -e; touch /outputs/a /checkpoint/a /tmp/a /dev/shm/a; ! touch /etc/a
        echo err >/dev/stderr; echo $(id -u) $(id -G) >/dev/stdout
    """
    assert (await run(host, job(rootfs, tier, script, image=ImageDefaults(user=user)))).text == ids


async def test_the_images_owners_modes_and_tmp_are_kept(host, tier, rootfs):
    (rootfs / "tmp").mkdir()
    (rootfs / "tmp/kept").write_text("")
    (rootfs / "tmp/kept").chmod(0o640)
    os.chown(rootfs / "tmp/kept", 1000, 44)
    assert (await run(host, job(rootfs, tier, "stat -c '%U %G %a' /tmp/kept"))).text == "app video 640"


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"args": ("nope",)}, 127, "no command 'nope'"),
        ({"args": ("/bin/nope",)}, 127, "no command"),
        ({"args": ("/dos.sh",)}, 127, "Unix line ends"),
        ({"args": ("/etc/passwd",)}, 126, "not an executable"),
        ({"args": ("/bin",)}, 126, "not an executable"),
        ({"args": ("/text",)}, 126, "not a Linux program"),
        ({"args": ("/roots-only",), "user": "app"}, 126, "permission denied"),
        ({"args": None}, 125, "no command to run"),
        ({"user": "ghost"}, 125, "no user 'ghost'"),
        ({"user": "app:ghosts"}, 125, "no group 'ghosts'"),
        ({"user": "4294967295"}, 125, "no user"),
        ({"workdir": "relative"}, 125, "is relative"),
        ({"workdir": "/etc/passwd"}, 125, "Not a directory"),
        ({"workdir": "/proc/self/fd/7"}, 125, "leads into /proc"),
        ({"workdir": "/" + "x" * 300}, 125, "too long"),
        ({"workdir": "/x" * 600}, 125, "too long"),
        ({"env": {"PATH": ":" * 1000}}, 125, "Shorten it"),
        ({"env": {"A=B": "c"}}, 125, "cannot name a variable"),
        ({"env": {"A": "\0"}}, 125, "NUL"),
        ({"env": {"A": "x" * MAX_STRING_BYTES}}, 125, "bytes each"),
        ({"image": ImageDefaults(stop_signal="SIGNOPE")}, 125, "STOPSIGNAL"),
    ],
)
async def test_a_job_that_cannot_start_says_why_and_leaves_nothing(
    host, tier, rootfs, changes, status, words
):
    for name, content, mode in (
        ("dos.sh", b"#!/bin/sh\r\n", 0o755),
        ("text", b"echo hello\n", 0o755),
        ("roots-only", b"#!/bin/sh\n", 0o700),
    ):
        (rootfs / name).write_bytes(content)
        (rootfs / name).chmod(mode)
    spec = job(rootfs, tier, **changes)
    with pytest.raises(StartError, match=words) as raised:
        await host.start(spec)
    assert raised.value.exit_code == status
    await until_no_traces(host.root, spec.id)


async def test_a_program_that_the_kernel_cannot_load_is_never_the_machines_fault(host, tier, rootfs):
    (rootfs / "broken").write_bytes(b"\x7fELF" + bytes(300))
    (rootfs / "broken").chmod(0o755)
    spec = job(rootfs, tier, args=("/broken",))
    if tier is Isolation.GVISOR:
        with pytest.raises(StartError, match="exec format error"):
            await host.start(spec)
    else:  # As under Docker, it shows only when the started container tries.
        ended = await run(host, spec)
        assert ended.exit.code != 0
        assert b"exec format error" in ended.stderr


async def test_the_working_folder_need_not_be_the_users_own(host, tier, rootfs):
    (rootfs / "root").chmod(0o700)
    assert (await run(host, job(rootfs, tier, "echo ran", user="app", workdir="/root"))).text == "ran"


@pytest.mark.parametrize("file", ["etc/passwd", "etc/group"])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(os.mkfifo, id="fifo"),
        pytest.param(lambda path: path.mkdir(), id="folder"),
        pytest.param(lambda path: path.symlink_to("/dev/zero"), id="device"),
        pytest.param(lambda path: path.symlink_to(path.name), id="loop"),
        pytest.param(lambda path: path.write_bytes(b"\n" * (MAX_ACCOUNT_FILE_BYTES + 1)), id="huge"),
        pytest.param(lambda path: path.write_bytes(b"x" * 100_000), id="long line"),
    ],
)
async def test_hostile_account_files_are_the_images_fault(host, rootfs, file, make):
    (rootfs / file).unlink()
    make(rootfs / file)
    with pytest.raises(StartError, match=f"/{file} cannot be used"):
        await host.start(job(rootfs, Isolation.CONTAINER))


def test_a_link_never_leads_to_the_hosts_account_file(rootfs, tmp_path):
    (tmp_path / "passwd").write_text("owner:x:7:7::/home/owner:/bin/sh\n")
    (rootfs / "etc/passwd").unlink()
    (rootfs / "etc/passwd").symlink_to("../../passwd")
    assert "owner" in (rootfs / "etc/passwd").read_text()
    with pytest.raises(StartError, match="no user 'owner'"):
        find_user(JobTree(rootfs), "owner")


@pytest.mark.parametrize("names", [("etc", "work"), ("tmp", "outputs", "proc", "dev")], ids=str)
async def test_links_at_mount_points_never_lead_to_the_host(host, tier, rootfs, tmp_path, names):
    outside = tmp_path / "outside"
    outside.mkdir()
    shutil.rmtree(rootfs / "etc")
    for name in names:
        (rootfs / name).symlink_to(outside)
    os.mkfifo(rootfs / "checkpoint")
    (rootfs / "sys").write_text("")
    script = "touch here /tmp/a /outputs/a /checkpoint/a && ls /proc/1 >/dev/null && cat /etc/hostname"
    spec = job(rootfs, tier, script, workdir="/work/new")
    assert (await run(host, spec)).text == spec.id
    assert list(outside.iterdir()) == []


async def test_the_network_files_replace_whatever_the_image_has_there(host, tier, rootfs, tmp_path):
    (tmp_path / "victim").write_text("untouched")
    (rootfs / "etc/resolv.conf").symlink_to(tmp_path / "victim")
    os.mkfifo(rootfs / "etc/hosts")
    (rootfs / "etc/hostname/folder").mkdir(parents=True)
    spec = job(rootfs, tier, "cat /etc/resolv.conf /etc/hostname; grep -c localhost /etc/hosts")
    assert (await run(host, spec)).text.split() == [spec.id, "2"]
    assert (tmp_path / "victim").read_text() == "untouched"
