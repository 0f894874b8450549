"""Looks for unwanted files in a layer with YARA-X, which is imported late to keep it out of the agent."""

from pathlib import Path
from typing import TYPE_CHECKING

from rvp.core.errors import InvalidInputError
from rvp.sandbox.images.errors import ImageFetchError
from rvp.sandbox.images.model import built_in_rules
from rvp.sandbox.images.orders import Match

if TYPE_CHECKING:
    from tarfile import TarInfo

    import yara_x

    from rvp.sandbox.images.layer import LayerReader

MAX_RULES_BYTES = 2 * 1024**2
MAX_FILE_SCAN_S = 600
MAX_REPORTED_CHARS = 256
_IN_MEMORY_BYTES = 32 * 1024**2


def check_rules(source: str) -> None:
    """Refuse YARA text that an agent could not compile. It may take seconds: call it in a thread."""
    _compile(source)


class Scanner:
    def __init__(self, source: str) -> None:
        import yara_x

        self._scanner = yara_x.Scanner(_compile(source))
        self._scanner.set_timeout(MAX_FILE_SCAN_S)
        self._failures = (yara_x.ScanError, yara_x.TimeoutError)

    def first_match(self, layer: "LayerReader", spool: Path) -> Match | None:
        for member in layer.members():
            if not member.isreg():
                continue
            path = "/" + member.name.removeprefix("./").lstrip("/")
            path = path.encode(errors="replace").decode()[:MAX_REPORTED_CHARS]
            try:
                matches = self._scan(layer, member, spool).matching_rules
            except self._failures as error:
                raise ImageFetchError(f"This machine could not scan {path!r} ({error}).") from None
            if matches:
                return Match(matches[0].identifier[:MAX_REPORTED_CHARS], path)
        return None

    def _scan(self, layer: "LayerReader", member: "TarInfo", spool: Path) -> "yara_x.ScanResults":
        if member.size <= _IN_MEMORY_BYTES and not member.issparse():
            return self._scanner.scan(b"".join(data for _, data in layer.pieces(member)))
        # Whole, not in windows: a rule's markers may lie far apart.
        try:
            with spool.open("wb") as file:
                layer.copy(member, file.fileno())
            return self._scanner.scan_file(str(spool))
        finally:
            spool.unlink(missing_ok=True)


def _compile(source: str) -> "yara_x.Rules":
    import yara_x

    if len(source.encode(errors="replace")) > MAX_RULES_BYTES:
        raise InvalidInputError(f"The scan rules are over the limit of {MAX_RULES_BYTES} bytes.")
    compiler = yara_x.Compiler()
    compiler.enable_includes(False)
    # Apart, so that an admin's names and global rules cannot touch the built-in ones.
    compiler.new_namespace("rvp")
    compiler.add_source(built_in_rules())
    compiler.new_namespace("admin")
    try:
        compiler.add_source(source)
    except UnicodeEncodeError:
        raise InvalidInputError("The scan rules are not valid text: save them as UTF-8.") from None
    except yara_x.CompileError:
        first = compiler.errors()[0]
        detail = "".join(f" ({label['text']})" for label in first["labels"][:1] if label["text"])
        problem = " ".join(f"{first['title']}{detail}".split())[:300]
        raise InvalidInputError(f"The scan rules have an error on line {first['line']}: {problem}.") from None
    return compiler.build()
