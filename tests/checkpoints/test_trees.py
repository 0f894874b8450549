"""Reading a folder that a stranger's job fills, and filling one from a stranger's snapshot."""

import os
import socket
import stat
import threading
from pathlib import Path

import pytest

from rvp.agent.checkpoints.capture import Reader
from rvp.agent.checkpoints.restore import restore
from rvp.agent.checkpoints.rules import UnsettledError
from rvp.protocol.snapshots import MAX_DEPTH, CheckpointError
from rvp.protocol.transfer import MAX_CHECKPOINT_ENTRIES
from rvp.sandbox.ids import FIRST_HOST_ID, RANGE_SIZE, IdMap
from rvp.sandbox.spec import SandboxError, StartError
from tests.checkpoints.fleet import DISK_BYTES, digest_of
from tests.checkpoints.manifests import DATA, HOSTILE, file, link

HERE, THERE = IdMap(FIRST_HOST_ID, (100_000,)), IdMap(FIRST_HOST_ID + RANGE_SIZE, (100_000,))


class Unchecked:
    """Serves any snapshot and any bytes, which the real server will not."""

    def __init__(self, entries, contents):
        self._entries, self._contents = entries, contents

    async def latest(self):
        return self._entries

    async def download(self, digest, receive):
        await receive(self._contents[digest])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    return tmp_path / "checkpoint"


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """Fails the test if anything about it changes."""
    monkeypatch.chdir(tmp_path)
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "diary").write_text("private")

    def state():
        return {path: path.lstat().st_ctime_ns for path in (outside, *outside.iterdir())}

    before = state()
    yield outside
    assert state() == before


@pytest.fixture
def reader(folder, tmp_path):
    return Reader(folder, HERE, DISK_BYTES, tmp_path / "copies")


def take(reader, listing=None, room_bytes=DISK_BYTES):
    return reader.take(listing or reader.look(), room_bytes, threading.Event())


def contents(reader, capture):
    found = {}
    for entry in capture.entries:
        if entry.digest:
            with os.fdopen(reader.open(capture, entry), "rb") as opened:
                found[entry.digest] = opened.read()
    return found


def described(folder, ids):
    return {
        path.relative_to(folder): (
            status.st_mode,
            ids.to_job(status.st_uid),
            ids.to_job(status.st_gid),
            status.st_mtime_ns,
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
        for status in [path.lstat()]
    }


async def test_a_tree_of_odd_things_comes_back_as_it_was(folder, reader, outside, tmp_path):
    for number, name in enumerate([b"\xff\xfe", b"a\nb", b"-rf", b"...", b" ", b"a\\b", b"n" * 255]):
        (folder / os.fsdecode(name)).write_text(str(number))
    folder.joinpath(*"d" * MAX_DEPTH).mkdir(parents=True)
    (folder / "empty").touch(mode=0)
    (folder / "twin").hardlink_to(folder / "-rf")
    for name, target in {"out": outside, "diary": outside / "diary", "loop": "loop", "up": "../.."}.items():
        (folder / name).symlink_to(target)
    with (folder / "sparse").open("wb") as sparse:
        sparse.truncate(8 << 20)
    os.chown(folder / "-rf", HERE.to_host(100_000), HERE.to_host(1000))
    os.lchown(folder / "diary", HERE.to_host(1000), HERE.to_host(1000))
    (tmp_path / "next").mkdir()

    capture = take(reader)
    served = contents(reader, capture)
    await restore(Unchecked(capture.entries, served), tmp_path / "next", THERE, DISK_BYTES)

    assert b"private" not in served.values()
    assert described(tmp_path / "next", THERE) == described(folder, HERE)
    assert (tmp_path / "next/-rf").stat().st_uid == THERE.to_host(100_000)
    assert (tmp_path / "next/sparse").stat().st_blocks == 0


def test_pipes_sockets_and_devices_are_left_out_and_never_opened(folder, reader, monkeypatch):
    monkeypatch.chdir(folder)
    os.mkfifo("pipe")
    os.mknod("zero", stat.S_IFCHR | 0o666, os.makedev(1, 5))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    Path("state").write_text("1")
    assert [entry.path for entry in take(reader).entries] == [b"state"]


@pytest.mark.parametrize("swap", ["file for link", "folder for link", "file for pipe"])
def test_what_is_swapped_in_after_the_listing_is_not_read(folder, reader, outside, swap):
    (folder / "run").mkdir()
    (folder / "run/diary").write_text("renters")
    listing = reader.look()
    capture = take(reader, listing, room_bytes=0)

    (folder / "run").rename(folder / "old")
    if swap == "folder for link":
        (folder / "run").symlink_to(outside)
    else:
        (folder / "run").mkdir()
        os.mkfifo(folder / "run/diary") if "pipe" in swap else (folder / "run/diary").symlink_to(
            outside / "diary"
        )

    with pytest.raises(UnsettledError):
        take(reader, listing)
    with pytest.raises(UnsettledError):
        contents(reader, capture)


def test_a_change_that_keeps_size_and_date_is_seen_and_only_that_file_is_read_again(folder, reader, tmp_path):
    (folder / "frozen").write_text("base")
    (folder / "step").write_text("1")
    was = (folder / "step").stat()
    take(reader)
    reader.drop_copies()

    (folder / "step").write_text("2")
    os.utime(folder / "step", ns=(was.st_atime_ns, was.st_mtime_ns))

    assert {entry.digest for entry in take(reader).entries} == {digest_of(b"base"), digest_of(b"2")}
    assert [copy.read_text() for copy in (tmp_path / "copies").iterdir()] == ["2"]


def test_the_job_may_overwrite_a_file_once_it_is_captured(folder, reader):
    (folder / "step").write_text("1")
    capture = take(reader)
    (folder / "step").write_text("2")
    assert contents(reader, capture) == {digest_of(b"1"): b"1"}


@pytest.mark.parametrize("change", ["rewritten", "added", "removed"])
def test_a_folder_that_changes_while_it_is_read_does_not_count(folder, reader, change):
    (folder / "a").write_text("1")
    listing = take(reader).listing
    (folder / "a").unlink() if change == "removed" else (
        folder / change.replace("rewritten", "a")
    ).write_text("2")
    with pytest.raises(UnsettledError):
        take(reader, listing)


def test_a_file_open_for_writing_holds_a_snapshot_back_unless_it_is_a_log(folder, reader):
    with (folder / "train.log").open("wb", buffering=0) as log:
        log.write(b"epoch 1\n")
        with (folder / "weights").open("wb"), pytest.raises(UnsettledError, match="/checkpoint/weights"):
            take(reader)
        with (folder / "weights").open("rb"):
            listing = reader.look()
            log.write(b"epoch 2\n")
            assert set(contents(reader, take(reader, listing)).values()) == {b"", b"epoch 1\n"}


def sparse_file(folder):
    with (folder / "hole").open("wb") as hole:
        hole.truncate(1 << 40)


def hard_links(folder):
    (folder / "0").write_bytes(bytes(1 << 20))
    for number in range(DISK_BYTES >> 20):
        (folder / f"link{number}").hardlink_to(folder / "0")


def many_pipes(folder):
    for number in range(MAX_CHECKPOINT_ENTRIES + 1):
        os.mkfifo(folder / str(number))


def deep_folders(folder):
    folder.joinpath(*"d" * (MAX_DEPTH + 1)).mkdir(parents=True)


@pytest.mark.parametrize(
    ("fill", "complaint"),
    [
        (sparse_file, "longer than the job's disk of 64 MB"),
        (hard_links, "longer than the job's disk of 64 MB"),
        (many_pipes, "more than 10000 entries"),
        (deep_folders, "more than 32 levels"),
    ],
)
def test_a_tree_past_a_limit_is_refused_before_any_of_it_is_read(folder, reader, fill, complaint):
    fill(folder)
    with pytest.raises(CheckpointError, match=complaint):
        reader.look()


@pytest.mark.parametrize("name", HOSTILE)
async def test_a_hostile_snapshot_makes_nothing(folder, outside, name):
    with pytest.raises(StartError, match="cannot be restored"):
        await restore(Unchecked(HOSTILE[name], {digest_of(DATA): DATA}), folder, THERE, DISK_BYTES)
    assert list(folder.iterdir()) == []


async def test_a_snapshot_gives_no_host_owner_no_set_id_and_no_say_over_a_links_target(folder, outside):
    entries = [
        file(b"root", mode=0o6755),
        file(b"alien", uid=2**32 - 1, gid=2**31),
        link(b"a", b"../outside/diary"),
    ]
    await restore(Unchecked(entries, {digest_of(DATA): DATA}), folder, THERE, DISK_BYTES)
    owners = {(path.lstat().st_uid, path.lstat().st_gid) for path in folder.iterdir()}
    assert owners == {(THERE.first_host_id, THERE.first_host_id)}
    assert stat.S_IMODE((folder / "root").stat().st_mode) == 0o755


@pytest.mark.parametrize("served", [b"dat", b"DATA", b"data and more"])
async def test_a_file_that_arrives_damaged_fails_the_start(folder, served):
    with pytest.raises(SandboxError, match="arrived damaged"):
        await restore(Unchecked([file(b"a")], {digest_of(DATA): served}), folder, THERE, DISK_BYTES)
    assert (folder / "a").stat().st_size <= len(DATA)
