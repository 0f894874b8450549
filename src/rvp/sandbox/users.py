"""USER as `docker run` reads it: a name or a number, with or without a group, from the image's own files."""

from dataclasses import dataclass

from rvp.sandbox.jobtree import JobTree
from rvp.sandbox.spec import StartError

MAX_ACCOUNT_FILE_BYTES = 1024 * 1024
MAX_ACCOUNT_LINE_BYTES = 60_000  # runc gives up on a longer line.
MAX_ID = 2**31 - 1
MAX_GROUPS = 100


@dataclass(frozen=True)
class User:
    uid: int
    gid: int
    groups: tuple[int, ...]  # The primary one too.
    home: str


def find_user(tree: JobTree, wanted: str) -> User:
    accounts = [row for row in _rows(tree, "/etc/passwd", 6) if _is_id(row[2]) and _is_id(row[3])]
    groups = [row for row in _rows(tree, "/etc/group", 4) if _is_id(row[2])]
    user, _, group = wanted.partition(":")
    uid, account = _look_up(user or "0", accounts, "user", "/etc/passwd")
    gid, home = (int(account[3]), account[5] or "/") if account else (0, "/")
    memberships = []
    if group:
        gid, _ = _look_up(group, groups, "group", "/etc/group")
    elif account:
        memberships = [int(row[2]) for row in groups if account[0] in row[3].split(",")]
    if len(memberships) > MAX_GROUPS:
        raise StartError(f"The job's user is in more than {MAX_GROUPS} groups. Name one, as in USER:GROUP.")
    return User(uid, gid, tuple(dict.fromkeys([gid, *memberships])), home)


def check_account_files(tree: JobTree) -> None:
    for path in ("/etc/passwd", "/etc/group"):
        _rows(tree, path, 0)


def _look_up(wanted: str, rows: list[list[str]], kind: str, file: str) -> tuple[int, list[str] | None]:
    if _is_id(wanted):
        return int(wanted), next((row for row in rows if int(row[2]) == int(wanted)), None)
    for row in rows:
        if row[0] == wanted:
            return int(row[2]), row
    raise StartError(
        f"The image has no {kind} {wanted[:100]!r} in {file}. Name one it has, or an id up to {MAX_ID}."
    )


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= len(str(MAX_ID)) and int(text) <= MAX_ID


def _rows(tree: JobTree, path: str, columns: int) -> list[list[str]]:
    # The runtimes read these files too, and would hang on a FIFO or a device: hence an error, even for root.
    def unusable(why: object) -> StartError:
        return StartError(f"The image's {path} cannot be used: {why}. Rebuild the image with a plain file.")

    try:
        file = tree.resolve(path)
        if not file.exists():
            return []
        if not file.is_file():
            raise unusable("it is not a regular file")
        if file.stat().st_size > MAX_ACCOUNT_FILE_BYTES:
            raise unusable(f"it is larger than {MAX_ACCOUNT_FILE_BYTES} bytes")
        lines = file.read_bytes().split(b"\n")
    except OSError as error:
        raise unusable(error.strerror) from error
    if any(len(line) > MAX_ACCOUNT_LINE_BYTES or b"\0" in line for line in lines):
        raise unusable(f"it has a NUL byte, or a line longer than {MAX_ACCOUNT_LINE_BYTES} bytes")
    rows = (line.decode(errors="replace").strip().split(":") for line in lines if not line.startswith(b"#"))
    return [row + [""] * (columns - len(row)) for row in rows if len(row) > 2]
