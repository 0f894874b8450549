"""Keeps one row that cannot be handled from stopping a loop that serves everyone."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from rvp.server.infra.database import is_passing

log = logging.getLogger(__name__)

COMPLAIN_EVERY_S = 60


@lru_cache(maxsize=4096)
def _complain(what: str, _period: int) -> None:
    """Cached, since the loop meets the same row on each round."""
    log.exception("%s cannot be handled and was skipped", what)


@contextmanager
def skipping(what: str) -> Iterator[None]:
    """A query in it needs a transaction of its own. A lost database is no row's fault, so it is raised."""
    try:
        yield
    except Exception as error:
        if is_passing(error):
            raise
        _complain(what, int(time.monotonic() // COMPLAIN_EVERY_S))
