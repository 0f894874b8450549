"""Reads the packets that the holder's rules copy out, and applies the abuse rules to them."""

import asyncio
import errno
import socket
import struct
from contextlib import suppress

from rvp.core.abuse import Abuse, Outcome, ScanWindow, is_pool_endpoint, stratum_method
from rvp.sandbox.network import netlink
from rvp.sandbox.network.layout import Slot
from rvp.sandbox.network.namespace import Namespace
from rvp.sandbox.network.rules import Event

COPIED_BYTES = 1024
BACKLOG_BYTES = 2 << 20
PACKETS_PER_TURN = 64
JUDGE_INTERVAL_S = 0.25

_LOG_PACKET, _LOG_CONFIG = 0x400, 0x401
_CONFIG_COMMAND, _CONFIG_MODE, _CONFIG_BATCH = 1, 2, 5
_BIND, _COPY_PACKET = 1, 2
_PAYLOAD, _PREFIX = 9, 10
_SO_RCVBUFFORCE = 33
_TCP_RESET = 0x04


class Watch:
    """Each job has its own socket, so one job's noise cannot hide another's abuse. Silence costs nothing."""

    def __init__(self, holder: Namespace, slot: Slot) -> None:
        self._loop = asyncio.get_running_loop()
        self._verdict: asyncio.Future[Abuse] = self._loop.create_future()
        self._scan = ScanWindow()
        self._overrun = False
        self._timer: asyncio.TimerHandle | None = None
        self._channel = _subscribe(holder, slot)
        self._loop.add_reader(self._channel.fileno(), self._read)

    async def verdict(self) -> Abuse:
        return await asyncio.shield(self._verdict)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._channel.fileno() >= 0:
            self._loop.remove_reader(self._channel.fileno())
            self._channel.close()

    def _read(self) -> bool:
        """Takes one turn's share of the backlog, and says whether that was all of it."""
        for _ in range(PACKETS_PER_TURN):
            try:
                datagram = self._channel.recv(netlink.MAX_DATAGRAM_BYTES)
            except BlockingIOError:
                return True
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self._overrun = True
                continue
            for kind, _, body in netlink.messages(datagram):
                if kind == _LOG_PACKET and (abuse := self._inspect(netlink.attributes(body[4:]))):
                    self._conclude(abuse)
                    return False
        return False

    def _inspect(self, fields: dict[int, bytes]) -> Abuse | None:
        event = Event(fields[_PREFIX].rstrip(b"\0").decode())
        packet = fields[_PAYLOAD]
        segment = packet[(packet[0] & 0xF) * 4 :]
        is_tcp = packet[9] == socket.IPPROTO_TCP
        if len(segment) < (20 if is_tcp else 8):
            return None
        side = 0 if event is Event.REPLIED else 1  # The far end is a reply's source.
        address = socket.inet_ntoa(packet[12 + 4 * side : 16 + 4 * side])
        port = struct.unpack_from("!HH", segment)[side]
        if event is Event.DNS:
            name = _question(segment[8:])
            return Abuse("mining", f"looked up the mining pool {name}") if is_pool_endpoint(name) else None
        if event is Event.JSON:
            method = stratum_method(segment[20:])
            return Abuse("mining", f"sent the Stratum call {method} to {address}:{port}") if method else None
        if event is Event.OPENED:
            outcome = Outcome.WAITING
        elif event is Event.BLOCKED or (is_tcp and segment[13] & _TCP_RESET):
            outcome = Outcome.FAILED
        else:
            outcome = Outcome.ANSWERED
        self._scan.note(address, "tcp" if is_tcp else "udp", port, outcome, self._loop.time())
        self._judge_soon()
        return None

    def _judge_soon(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(JUDGE_INTERVAL_S, self._judge)

    def _judge(self) -> None:
        self._timer = None
        # An answer still in the backlog, or lost from it, must not be taken for silence.
        if not self._read():
            if not self._verdict.done():
                self._judge_soon()
            return
        if self._overrun:
            self._overrun = False
            self._scan.forget_waiting()
        now_s = self._loop.time()
        if abuse := self._scan.verdict(now_s):
            self._conclude(abuse)
        elif self._scan.is_undecided(now_s):
            self._judge_soon()

    def _conclude(self, abuse: Abuse) -> None:
        self._verdict.set_result(abuse)
        self.stop()


def _subscribe(holder: Namespace, slot: Slot) -> socket.socket:
    with holder.entered():
        channel = netlink.connect(netlink.NETFILTER)
    request = (
        struct.pack("!BBH", socket.AF_UNSPEC, 0, slot.number)
        + netlink.attribute(_CONFIG_COMMAND, bytes([_BIND]))
        + netlink.attribute(_CONFIG_MODE, struct.pack("!IBx", COPIED_BYTES, _COPY_PACKET))
        + netlink.attribute(_CONFIG_BATCH, struct.pack("!I", 1))
    )
    try:
        with suppress(PermissionError):
            channel.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, BACKLOG_BYTES)
        netlink.ask(channel, _LOG_CONFIG, request, netlink.ACK)
    except OSError:
        channel.close()
        raise
    channel.setblocking(False)
    return channel


def _question(query: bytes) -> str:
    labels = []
    offset = 12
    while offset < min(len(query), 12 + 255) and (length := query[offset]):
        labels.append(query[offset + 1 : offset + 1 + length])
        offset += 1 + length
    return b".".join(labels).decode("ascii", errors="replace")
