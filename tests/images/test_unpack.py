import gzip
import os
import stat
import struct
import subprocess
import tarfile
from pathlib import Path

import zstandard

from tests.support.images import MTIME, Entry, TestImage, digest, file, folder, hardlink, layer, symlink

NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


def describe(root: Path) -> dict[str, tuple]:
    found, first_names = {}, {}
    for path in [root, *sorted(root.rglob("*"))]:
        status, name = path.lstat(), str(path.relative_to(root))
        is_file = stat.S_ISREG(status.st_mode)
        found[name] = (
            stat.filemode(status.st_mode),
            (status.st_uid, status.st_gid, status.st_mtime_ns),
            path.readlink() if path.is_symlink() else digest(path.read_bytes()) if is_file else None,
            first_names.setdefault(status.st_ino, name),
            {key: os.getxattr(path, key) for key in os.listxattr(path, follow_symlinks=False)},
        )
    return found


def names(root: Path) -> set[str]:
    return set(describe(root)) - {"."}


async def test_a_multi_layer_image_equals_what_umoci_makes_of_it(pull, tmp_path):
    folders = (".", "usr", "usr/lib", "gone", "gone/deep", "opaque", "opaque/sub", "to-file", "kept")
    base = {
        **{name: folder() for name in folders},
        "lib": symlink("usr/lib"),
        "abs": symlink("/usr/lib", uid=7, gid=8),
        "to-real-folder": symlink("usr"),
        "usr/su": file("su", 0o4755),
        "usr/ping": file(
            "ping", 0o755, uid=3, xattrs={"security.capability": NET_RAW, "user.note": b"\xff\0"}
        ),
        "usr/ping6": hardlink("usr/ping"),
        "usr/shared": "old",
        "usr/shared-too": hardlink("./usr/shared"),
        "tmp": folder(0o1777),
        "team": folder(0o2750, uid=1000, gid=65535, xattrs={"user.old": b"1"}),
        "team/locked": file("secret", 0o000, uid=1000, gid=1000, mtime=MTIME + 0.5),
        "pipe": Entry(tarfile.FIFOTYPE),
        "имя " + "x" * 150: "a long name",
        **dict.fromkeys(
            ("gone/deep/a", "opaque/a", "opaque/sub/b", "to-file/c", "to-folder", "kept/d"), "old"
        ),
    }
    middle = {
        ".wh.gone": "",
        "opaque/early": "new",
        "opaque/.wh..wh..opq": "",
        "opaque/late": "new",
        "lib/through-relative.so": "1",
        "abs/through-absolute.so": "2",
        "to-real-folder": folder(),
        "to-file": "now a file",
        "to-folder": folder(0o711),
        "usr/shared": "new",
        "team": folder(0o2770, uid=1001, gid=1001, mtime=MTIME + 9),
    }
    top = {"usr/su-too": hardlink("/usr/su"), "kept/.wh.d": "", "kept/.wh.never-there": "", "gone": folder()}
    built = TestImage([layer(base), layer(middle), layer(top)])
    (tmp_path / "layout").mkdir()
    subprocess.run(
        ["tar", "-xf", built.write_oci_archive(tmp_path / "a.tar"), "-C", tmp_path / "layout"], check=True
    )
    subprocess.run(["umoci", "raw", "unpack", "--image", "layout:latest", "umoci"], cwd=tmp_path, check=True)
    ours = describe((await pull(built)).rootfs)
    assert ours == describe(tmp_path / "umoci")
    assert ours["usr/ping6"][-2:] == ("usr/ping", {"security.capability": NET_RAW, "user.note": b"\xff\0"})


async def test_whiteouts_hide_only_earlier_layers(pull):
    lower = {"foo/old": "", "bar/sub/old": "", "again": "old"}
    upper = {"foo/.wh..wh..opq": "", "foo/new": "", "bar/sub/new": "", "bar/.wh..wh..opq": ""}
    image = await pull(TestImage([layer(lower), layer(upper | {"again": "new", ".wh.again": ""})]))
    assert names(image.rootfs) == {"foo", "foo/new", "bar", "bar/sub", "bar/sub/new", "again"}


async def test_what_could_harm_the_host_is_left_out(pull):
    marks = ("trusted.overlay.opaque", "user.overlay.redirect", "security.selinux", "user.kept")
    members = {
        "disk": Entry(tarfile.BLKTYPE),
        "whiteout": Entry(tarfile.CHRTYPE),
        "marked": folder(xattrs=dict.fromkeys(marks, b"y")),
        "far": file("", 0o6755, uid=70_000, gid=2**32 - 1),
    }
    found = describe((await pull(TestImage([layer(members)]))).rootfs)
    assert set(found) == {".", "marked", "far"}
    assert found["marked"][-1] == {"user.kept": b"y"}
    assert found["far"][:2] == ("-rwxr-xr-x", (65534, 65534, MTIME * 10**9))


async def test_the_odd_layers_that_builders_make_are_accepted(pull):
    def in_two_parts(compress, name):
        data = layer({name: "1"})
        return data, compress(data[:100]) + compress(data[100:])

    unpadded = layer({"unpadded": "abc"})[:515]
    pairs = [(b"", b""), (bytes(1024), bytes(1024)), (unpadded, unpadded)]
    pairs += [in_two_parts(gzip.compress, "gzip"), in_two_parts(zstandard.compress, "zstd")]
    built = TestImage(
        [blob for _, blob in pairs], compression="none", diff_ids=[digest(tar) for tar, _ in pairs]
    )
    assert names((await pull(built)).rootfs) == {"unpadded", "gzip", "zstd"}


async def test_sparse_files_keep_their_content_and_their_holes(pull, tmp_path):
    layers = []
    for kind in ("gnu", "posix"):
        with (tmp_path / kind).open("wb") as sparse:
            sparse.seek(1024**2)
            sparse.write(b"island")
            sparse.truncate(3 * 1024**2)
        layers.append(subprocess.check_output(["tar", "-cS", f"--format={kind}", kind], cwd=tmp_path))
    image = await pull(TestImage(layers))
    for kind in ("gnu", "posix"):
        assert digest((image.rootfs / kind).read_bytes()) == digest((tmp_path / kind).read_bytes())
        assert (image.rootfs / kind).stat().st_blocks < 100
