"""The agent's own view of the machine: which attempts it holds, and whether the owner's rules allow them."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from rvp.agent.attempt import Attempt, Workshop
from rvp.agent.checkpoints.pace import Pace
from rvp.agent.gateway import Gateway
from rvp.agent.hardware import describe
from rvp.agent.images import Images
from rvp.agent.journal import Entry, Journal
from rvp.agent.state import State, save_state
from rvp.agent.telemetry import Gauges
from rvp.agent.translation import NotAllowedError
from rvp.core.hardware import Hardware
from rvp.core.hours import working_hours
from rvp.core.kinds import Isolation
from rvp.core.lifecycle import Reason
from rvp.core.policy import Policy, Tenant, offer_of, unwelcome
from rvp.protocol.link import Assignment, Desired, Order, Report, decode
from rvp.sandbox.doctor import examine
from rvp.sandbox.host import SandboxHost
from rvp.sandbox.record import boot_id
from rvp.sandbox.sandbox import Sandbox

log = logging.getLogger(__name__)

RULES_EVERY_S = 10  # Also notices a clock that was set, or a wake from sleep.
EXAMINE_AGAIN_S = (30, 3600)  # From the first to the second, doubling, while it can take no jobs.


class Machine:
    def __init__(
        self, folder: Path, state: State, gateway: Gateway, host: SandboxHost, images: Images
    ) -> None:
        self.news = asyncio.Event()
        self.hardware_changed = asyncio.Event()
        self._state = state
        self._saved = msgspec.json.encode(state)
        pace = Pace(lambda: state.policy.bandwidth_bps)
        self._shop = Workshop(
            folder, gateway, host, images, Journal(folder / "attempts"), self.news, pace, self._admit
        )
        self._attempts: dict[str, Attempt] = {}  # Oldest first.
        self._runs: dict[asyncio.Task[None], Attempt] = {}  # Also of released attempts, until they are gone.
        self._gauges = Gauges(folder, self._jobs_cpu_ms)
        self._examined = asyncio.Event()
        self._leaving = False

    async def recover(self) -> None:
        """Takes up what an earlier process left. An attempt whose sandbox is gone is no longer reported."""
        shop = self._shop
        if self._state.public_address:
            shop.host.uplink.forbid([ip_address(self._state.public_address)])
        sandboxes = {sandbox.id: sandbox for sandbox in await shop.host.recover()}
        for entry in shop.journal.load():
            sandbox = sandboxes.pop(entry.assignment.id, None)
            if entry.assignment.machine_id == self._state.machine_id and (
                sandbox or entry.result or not entry.started
            ):
                self._begin(entry, sandbox)
                continue
            await shop.journal.remove(entry)
            if sandbox:
                await sandbox.destroy()
        for stray in sandboxes.values():
            await stray.destroy()
        shop.images.store.keep_only(set(self._attempts))

    async def examine(self, tiers: Sequence[Isolation]) -> None:
        """Returns once the machine is fit for jobs."""
        pause_s, longest_s = EXAMINE_AGAIN_S
        while True:
            before = self._state.hardware
            held_disk = before.disk_bytes if before and self._attempts else None
            findings = await examine(self._shop.host, tiers)
            found = self._state.hardware = await describe(self._shop.host, findings, disk_bytes=held_disk)
            self._examined.set()
            if found != before:
                self.hardware_changed.set()
            self.save()
            for problem in found.problems:
                log.warning("%s", problem)
            if offer_of(found, self._state.policy).tiers:
                return
            log.warning("this machine takes no jobs until that is put right; see `rvp agent doctor`")
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, longest_s)

    async def hardware(self) -> Hardware:
        """With jobs running, the last examination will do for now: they must be reported without delay."""
        if not (self._attempts and self._state.hardware):
            await self._examined.wait()
        assert self._state.hardware
        return self._state.hardware

    def report(self) -> Report:
        statuses = [attempt.status() for attempt in self._attempts.values()]
        telemetry = self._gauges.read(self._state.download_bps)
        return Report(statuses, telemetry, self._leaving, self._shop.images.cached_keys())

    def welcomed(self, address: str) -> None:
        self._state.public_address = address
        self._shop.host.uplink.forbid([ip_address(address)])

    def obey(self, desired: Desired) -> None:
        self._state.policy = desired.policy
        orders = {order.id: order for order in desired.orders}
        for unwanted in self._attempts.keys() - orders.keys():
            self._attempts.pop(unwanted).release()
        for order in orders.values():
            if order.id not in self._attempts and (assignment := self._verified(order)):
                self._begin(Entry(assignment, order.funded_ms, boot_id(), datetime.now(UTC)))
                self.news.set()
            if attempt := self._attempts.get(order.id):
                attempt.follow(order)
        self._apply_rules()

    async def keep_rules(self) -> None:
        """Enforces the schedule whether or not the platform can be reached."""
        while True:
            self._apply_rules()
            now = datetime.now(UTC)
            until = working_hours(self._state.policy, now).until
            await asyncio.sleep(min(RULES_EVERY_S, (until - now).total_seconds()) if until else RULES_EVERY_S)

    async def leave(self) -> None:
        """Gives every job notice, and returns when the platform has taken them all back."""
        self._leaving = True
        self._apply_rules()
        self.news.set()
        while self._runs:
            await asyncio.wait(self._runs)

    async def let_go(self) -> None:
        """Stops watching the jobs, which go on running."""
        for run in self._runs:
            run.cancel()
        if self._runs:
            await asyncio.wait(self._runs)
        self.save()

    def save(self) -> None:
        if (current := msgspec.json.encode(self._state)) != self._saved:
            try:
                save_state(self._shop.folder, self._state)
                self._saved = current
            except OSError as error:
                log.warning("cannot save the agent's state: %s", error)

    def _verified(self, order: Order) -> Assignment | None:
        if not order.assignment:
            return None
        try:
            key = Ed25519PublicKey.from_public_bytes(self._state.signing_key)
            key.verify(order.assignment.signature, order.assignment.payload)
            assignment = decode(order.assignment.payload, type=Assignment)
            if (assignment.id, assignment.machine_id) == (order.id, self._state.machine_id):
                return assignment
        except (InvalidSignature, msgspec.DecodeError):
            pass
        log.warning("refused attempt %s: the platform did not sign it for this machine", order.id)
        return None

    def _begin(self, entry: Entry, sandbox: Sandbox | None = None) -> None:
        attempt = self._attempts[entry.assignment.id] = Attempt(self._shop, entry, sandbox)
        run = asyncio.create_task(attempt.run(), name=attempt.id)
        self._runs[run] = attempt
        run.add_done_callback(self._run_ended)

    def _run_ended(self, run: asyncio.Task[None]) -> None:
        attempt = self._runs.pop(run)
        if not run.cancelled() and run.exception():
            log.error(
                "attempt %s was not cleared away; the next start will", attempt.id, exc_info=run.exception()
            )

    def _unwelcome(self) -> list[str]:
        tenants = {
            key: Tenant(entry.assignment.claim, entry.assignment.isolation, entry.assignment.network)
            for key, attempt in self._attempts.items()
            if not (entry := attempt.entry).result and not entry.stop
        }
        policy, hardware = self._state.policy, self._state.hardware
        if self._leaving or not hardware or not working_hours(policy, datetime.now(UTC)).open:
            return list(tenants)
        return unwelcome(offer_of(hardware, policy), tenants)

    def _apply_rules(self) -> None:
        detail = "the owner stopped the agent" if self._leaving else "the owner's rules no longer allow it"
        for key in self._unwelcome():
            self._attempts[key].stop(Reason.EVICTED, detail)
        self.save()

    async def _admit(self, entry: Entry) -> Policy:
        await self._examined.wait()
        # A job that the platform gave up may still hold the memory or the card that this one was given.
        while dying := [
            attempt.sandbox
            for attempt in self._runs.values()
            if attempt.id not in self._attempts and attempt.sandbox and attempt.sandbox.running
        ]:
            await dying[0].wait()
        if entry.assignment.id in self._unwelcome():
            raise NotAllowedError("the owner's rules leave no place for it")
        return self._state.policy

    def _jobs_cpu_ms(self) -> dict[str, int]:
        running = [attempt.sandbox for attempt in self._attempts.values() if attempt.sandbox]
        return {sandbox.id: sandbox.usage().cpu_ms for sandbox in running if sandbox.running}
