"""Snapshots that a dishonest machine could offer, by what is wrong with them."""

from rvp.protocol.snapshots import MAX_DEPTH
from rvp.protocol.transfer import MAX_CHECKPOINT_ENTRIES, CheckpointEntry
from tests.checkpoints.fleet import DISK_BYTES, file_entry

DATA = b"data"


def file(path, **changes):
    return file_entry(path, DATA, **changes)


def folder(path, **changes):
    return CheckpointEntry(path, "folder", 0o755, 0, 0, 0, **changes)


def link(path, target):
    return CheckpointEntry(path, "symlink", 0o777, 0, 0, 0, target=target)


def nested(name, depth):
    return [folder(b"/".join([name] * level)) for level in range(1, depth + 1)]


# Where one of these leads out, it leads to the folder `outside`, beside the one that is restored.
HOSTILE = {
    "parent": [file(b"../outside/new")],
    "parent as a folder": [folder(b".."), folder(b"../outside"), file(b"../outside/new")],
    "parent further in": [folder(b"a"), file(b"a/../../outside/new")],
    "absolute": [file(b"/proc/self/cwd/outside/new")],
    "dot": [folder(b".")],
    "empty name": [folder(b"a"), file(b"a//b")],
    "trailing slash": [link(b"a", b"../outside"), folder(b"a/")],
    "NUL": [file(b"a\0b")],
    "through a link": [link(b"a", b"../outside"), file(b"a/new")],
    "link, then file": [link(b"a", b"../outside/diary"), file(b"a")],
    "folder, then link": [folder(b"a"), link(b"a", b"../outside"), file(b"a/new")],
    "through a file": [file(b"a"), file(b"a/b")],
    "before its folder": [file(b"a/b"), folder(b"a")],
    "file with a target": [file(b"a", target=b"../outside/diary")],
    "folder with a target": [folder(b"a", target=b"../outside"), file(b"a/new")],
    "file with no digest": [file(b"a", digest=None)],
    "link to nothing": [link(b"a", b"")],
    "link with a NUL": [link(b"a", b"b\0")],
    "long name": [file(b"n" * 256)],
    "long path": nested(b"n" * 255, 17),
    "long target": [link(b"a", b"t" * 4096)],
    "long names in all": [link(b"%d" % number, b"t" * 4000) for number in range(1100)],
    "deep": nested(b"d", MAX_DEPTH + 1),
    "many": [folder(b"%d" % number) for number in range(MAX_CHECKPOINT_ENTRIES + 1)],
    "large": [file(b"a", size_bytes=DISK_BYTES), file(b"b")],
}
