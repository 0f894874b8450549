"""What the doctor reports."""

from dataclasses import dataclass

from rvp.core.kinds import Isolation


@dataclass(frozen=True)
class Finding:
    """Whether one guarantee holds in one tier."""

    isolation: Isolation
    guarantee: str
    held: bool
    detail: str = ""  # What the probe saw.
    remedy: str = ""  # Empty when it held.
    internet_only: bool = False  # It bears only on jobs with `network: internet`.
