"""One connection between an agent and the gateway. It carries the real messages, encoded.

A real link is a WebSocket, which loses and reorders only by breaking. A garbled line here is harsher.
"""

from rvp.protocol import link
from rvp.protocol.link import Desired, Hello, Report, Welcome
from tests.simulation.timeline import SECOND

MAX_DELAY_MS = 20 * SECOND
GIVE_UP_MS = 10 * SECOND  # An agent's kernel drops a connection whose data goes unanswered for this long.


class Link:
    def __init__(self, world, agent):
        self.world, self.agent, self.pc = world, agent, agent.pc
        self.server = world.server  # A later process knows nothing of this connection.
        self.session = None
        self._time = world.time
        self._last_arrival_ms = {}  # By direction.
        self._unanswered_since_ms = None

    def to_server(self, message):
        now_ms = self._time.now_ms
        if self.pc.cut_off:
            self._unanswered_since_ms = self._unanswered_since_ms or now_ms
            if now_ms - self._unanswered_since_ms >= GIVE_UP_MS:
                self.agent.link_broke(self)
        elif not self.server.alive or (self.session and self.session.closed):
            self.to_agent(None)
        else:
            self._unanswered_since_ms = None
            self._carry(message, self._reach_server)

    def to_agent(self, message):
        """None closes the connection, in either direction."""
        if not self.pc.cut_off:
            self._carry(message, self._reach_agent)

    def _carry(self, message, arrive):
        time, data = self._time, link.encode(message)
        time.trace.update(data)
        if self.pc.garbled and isinstance(message, Report | Desired) and time.chance(0.5):
            mishap = time.random.choice(("lost", "delayed", "reordered", "repeated", "repeated late"))
            time.tell(self.pc.id, f"message {mishap}", type(message).__name__)
        else:
            mishap = None
        if mishap in ("reordered", "repeated late"):
            time.after(time.between(SECOND, MAX_DELAY_MS), arrive, data, False)
        if mishap not in ("lost", "reordered"):
            delay_ms = time.between(SECOND, MAX_DELAY_MS) if mishap == "delayed" else self.pc.latency_ms
            arrival_ms = max(time.now_ms + delay_ms, self._last_arrival_ms.get(arrive, 0))
            self._last_arrival_ms[arrive] = arrival_ms
            time.after(arrival_ms - time.now_ms, arrive, data, mishap == "repeated")

    def _reach_server(self, data, twice):
        self.server.when_running(self._serve, link.decode(data, type=Hello | Report | None), twice)

    def _serve(self, message, twice):
        if isinstance(message, Hello):
            self.session = self.server.accept(self, message)
        elif self.session and not self.session.closed:
            if message is None:
                self.session.close()
                return
            self.world.truth.delivered(message)
            self.session.take(message)
            if twice:
                self.server.flush()
                with self.world.invariants.repeating(self.pc.id, "a report"):
                    self.session.take(message)
                    self.server.flush()

    def _reach_agent(self, data, twice):
        self.agent.when_running(self._obey, link.decode(data, type=Welcome | Desired | None), twice)

    def _obey(self, message, twice):
        self.agent.receive(self, message)
        if twice:
            with self.world.invariants.repeating(self.pc.id, "an order"):
                self.agent.receive(self, message)
