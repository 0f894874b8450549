"""The fake clock, the events that wait on it, and the story of what happened."""

import hashlib
import heapq
import itertools
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

EPOCH = datetime(2030, 1, 7, 12, tzinfo=UTC)
SECOND, MINUTE, HOUR = 1000, 60_000, 3_600_000


def moment(at_ms):
    return EPOCH + timedelta(milliseconds=at_ms)


def ms_of(when):
    return (when - EPOCH) // timedelta(milliseconds=1)


def span(ms):
    return f"{ms // HOUR}:{ms // MINUTE % 60:02}:{ms % MINUTE / SECOND:06.3f}"


class Line(NamedTuple):
    at_ms: int
    subject: str  # A job, a PC, a renter or "platform".
    kind: str
    detail: str

    def __str__(self):
        return f"{span(self.at_ms)}  {self.subject:9} {self.kind}{self.detail and ': '}{self.detail}"


class Timeline:
    def __init__(self, seed):
        self.random = random.Random(seed)  # The only source of chance.
        self.now_ms = 0
        self.now = EPOCH
        self.steps = 0
        self.story = []
        self.seen = Counter()
        self.trace = hashlib.sha256()  # Of the story and of every message.
        self._events = []
        self._order = itertools.count()

    def after(self, delay_ms, action, *args):
        heapq.heappush(self._events, (self.now_ms + max(delay_ms, 0), next(self._order), action, args))

    def step(self):
        at_ms, _, action, args = heapq.heappop(self._events)
        if at_ms != self.now_ms:
            self.now_ms, self.now = at_ms, moment(at_ms)
        self.steps += 1
        action(*args)

    def tell(self, subject, kind, detail=""):
        self.story.append(Line(self.now_ms, subject, kind, detail))
        self.seen[kind] += 1
        self.trace.update(str(self.story[-1]).encode())

    def between(self, low_ms, high_ms):
        """As likely to be seconds as minutes or hours, since the rules have thresholds at every scale."""
        return round(low_ms * (high_ms / low_ms) ** self.random.random())

    def chance(self, probability):
        return self.random.random() < probability
