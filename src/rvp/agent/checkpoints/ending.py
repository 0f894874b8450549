"""Whether what an ended job left in /checkpoint can be trusted. Its death closes every file, done or not."""

from dataclasses import dataclass

from rvp.agent.checkpoints.listing import Listing, is_same
from rvp.sandbox.spec import Exit

_SIGNAL_CODES = range(128 + 1, 128 + 65)


@dataclass(frozen=True)
class AtNotice:
    """The folder just before the stop signal was sent."""

    listing: Listing
    unfinished: list[bytes]  # Open for writing.
    quiet: bool  # It had not just changed.

    def torn(self, now: Listing) -> list[bytes]:
        """The unfinished files that the job cannot be seen to have finished."""
        if self.quiet:
            return [path for path in self.unfinished if now.get(path) == self.listing[path]]
        # A handler that only exits cuts a write short, and the file's last bytes make it look tended to.
        return self.still_there(now)

    def still_there(self, now: Listing) -> list[bytes]:
        """The unfinished files that the job has not renamed or removed since."""
        return [path for path in self.unfinished if path in now]


def left_whole(exit_: Exit, stop_signal: int, notice: AtNotice | None, now: Listing) -> bool:
    if exit_.code is None or exit_.out_of_memory or exit_.code in _SIGNAL_CODES:
        if notice is None or notice.still_there(now):
            return False
        unchanged = is_same(now, notice.listing)
        if exit_.code == 128 + stop_signal:
            # Many handlers exit with the status that death by the signal gives, so it may have been either.
            # Death can tear only a write begun just as the signal came, which a busy job may well have.
            return notice.quiet or unchanged
        return notice.quiet and unchanged
    return not (notice and notice.torn(now))
