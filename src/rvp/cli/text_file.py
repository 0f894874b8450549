"""Reads a text file however an editor or shell saved it."""

import codecs
import re
import sys
from pathlib import Path

from rvp.core.errors import InvalidInputError
from rvp.core.units import MIB, format_size

MAX_FILE_BYTES = 2 * MIB
STDIN = "-"

# UTF-32 comes first: its little-endian mark starts as UTF-16's does.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def problem_at(path: str, line: int | None, text: str) -> InvalidInputError:
    name = "standard input" if path == STDIN else path
    return InvalidInputError(f"{name}, line {line}: {text}" if line else f"{name}: {text}")


def read_text(path: str) -> str:
    """With `\\n` for every line end, and no byte-order mark."""
    try:
        if path == STDIN:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise problem_at(path, None, f"it is larger than the limit of {format_size(MAX_FILE_BYTES)}")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise problem_at(path, line, "this is not UTF-8 text; save the file as UTF-8") from None
    # Joining files leaves marks in the middle, and `copy` on Windows adds Ctrl-Z at the end.
    text = re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r\r\n|\r\n?", "\n", text)).removesuffix("\x1a")
    if (position := text.find("\0")) >= 0:
        raise problem_at(path, text.count("\n", 0, position) + 1, "this is not text; save the file as UTF-8")
    return text


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if len(data) >= 2 and data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"
