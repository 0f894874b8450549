"""The platform's six invariants, checked against the truth with arithmetic of their own.

After each step they look at every row that it wrote and every PC that it touched.
"""

from collections import Counter
from contextlib import contextmanager

from rvp.core.lifecycle import Reason, State
from tests.simulation.network import MAX_DELAY_MS
from tests.simulation.server.store import Account, Attempt, Job, Machine, Transfer
from tests.simulation.timeline import HOUR, MINUTE, SECOND, ms_of

INVARIANTS = {
    1: "The ledger sums to zero, no balance is negative, and each hold is resolved once.",
    2: "No second is billed twice, or beyond what was confirmed.",
    3: "At most one attempt's result is accepted for a task.",
    4: "No machine is given more than its owner offered.",
    5: "An acknowledged job is never lost, and ends once faults stop.",
    6: "A repeated request or message changes nothing.",
}
NOTICE_MS = 30 * SECOND
AFTERMATH_MS = MINUTE  # How long a fault may still be felt after it has ended.
FINAL = (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class ViolationError(AssertionError):
    def __init__(self, number, subject, finding):
        super().__init__(f"{subject}: {finding}\nInvariant {number}: {INVARIANTS[number]}")
        self.number, self.subject = number, subject


def require(holds, number, subject, finding):
    if not holds:
        raise ViolationError(number, subject, finding)


def cost(price_per_hour, run_ms):
    return (price_per_hour * run_ms + HOUR - 1) // HOUR


def fits(claims, hardware, rules):
    """Without `rules`, the whole machine."""

    def within(name, share, total):
        offered = total if not rules else total * getattr(rules, share).percent // 100
        return sum(getattr(claim, name) for claim in claims) <= offered

    cards = [uuid for claim in claims for uuid in claim.gpu_uuids]
    allowed = rules.gpu_ids if rules else None
    return (
        within("millicores", "cpus", hardware.cores * 1000)
        and within("memory_bytes", "memory", hardware.memory_bytes)
        and within("disk_bytes", "disk", hardware.disk_bytes)
        and len(cards) == len(set(cards))
        and set(cards) <= {gpu.uuid for gpu in hardware.gpus if allowed is None or gpu.index in allowed}
        and not (claims and rules and rules.paused)
    )


class Invariants:
    def __init__(self, world):
        self._world, self._store, self._truth = world, world.store, world.truth
        self._books = Counter()
        self._paid = Counter()  # By attempt, and by job.
        self._rounded = set()
        self._ended = set()  # The attempts and jobs that had ended before this step.
        self._touched = {}

    def watch(self, pc):
        self._touched[pc] = None

    @contextmanager
    def repeating(self, subject, what):
        """For the second of two equal deliveries in a row."""
        pc = self._world.pcs.get(subject)
        writes, held = len(self._store.writes), pc and repr((pc.journal, pc.policy))
        yield
        self._world.time.seen[f"repeat of {what}"] += 1
        changed = [(type(row).__name__, list(former or ())) for row, former in self._store.writes[writes:]]
        require(not changed, 6, subject, f"the repeat of {what} changed {changed}")
        require(held == (pc and repr((pc.journal, pc.policy))), 6, subject, f"{what} was obeyed twice")

    def check(self):
        if not (self._store.writes or self._touched):
            return
        writes, self._store.writes = self._store.writes, []
        for row, former in writes:
            if row in self._ended:
                job = getattr(row, "job", row)
                raise ViolationError(3, job.id, f"{row.id} changed after its end: {list(former)}")
            self._check_write(row, former)
        for row in dict.fromkeys(row for row, _ in writes):
            match row:
                case Attempt():
                    self._check_bill(row)
                case Job():
                    self._check_job(row)
                case Account():
                    self._check_account(row)
        while self._touched:
            self._check_pc(self._touched.popitem()[0])

    def _check_write(self, row, former):
        match row:
            case Attempt() if former is None:
                self._check_placement(row)
            case Attempt() if "reason" in former:
                self._check_ending(row)
            case Transfer():
                self._post(row)
            case Machine() if former and "policy" in former:
                staying = [each.terms.claim for each in self._store.live_on(row) if not each.stop_reason]
                require(
                    fits(staying, row.hardware, row.policy), 4, row.id, "its new rules evicted too little"
                )
            case Machine() if former and former.get("attendance"):
                lost = row.attendance.losses > former["attendance"].losses
                troubled = self._world.pcs[row.id].troubled_since(
                    ms_of(former["last_seen_at"]) - AFTERMATH_MS
                )
                require(troubled or not lost, 5, row.id, "its rating fell for the platform's own outage")

    def _post(self, transfer):
        subject = transfer.subject
        job = getattr(subject, "job", subject)
        require(sum(transfer.entries.values()) == 0, 1, job.id, f"{transfer.entries} does not sum to zero")
        self._books.update(transfer.entries)
        if transfer.kind == "credit":
            return
        charge = -transfer.entries["funds", job.account.id]
        require(charge >= 0, 1, job.id, f"it was charged {charge}")
        self._paid.update({subject: charge, job: charge})
        if transfer.kind == "rounding":
            ran = [attempt for attempt in job.attempts if attempt.billed_ms]
            extra_ms = -sum(attempt.billed_ms for attempt in ran) % self._world.increment.ms
            most = cost(ran[-1].terms.price_micros, extra_ms)
            require(job not in self._rounded and charge <= most, 2, job.id, f"it was rounded up by {charge}")
            self._rounded.add(job)

    def _check_account(self, account):
        live = [attempt for attempt in self._store.live.values() if attempt.job.account is account]
        spent = sum(self._paid[job] for job in self._store.jobs.values() if job.account is account)
        left = self._truth.paid_in[account.id] - spent
        books_agree = account.funds == self._books["funds", account.id] == left
        require(books_agree, 1, account.id, f"its balance is {account.funds}, but {left} should be left")
        require(account.held == sum(each.hold for each in live), 1, account.id, "it holds money for nothing")
        require(
            0 <= account.held <= account.funds, 1, account.id, f"{account.held} of {account.funds} is held"
        )

    def _check_bill(self, attempt):
        key, job_id, lease, truth = attempt.id, attempt.job.id, attempt.lease, self._truth
        price, confirmed_ms = attempt.terms.price_micros, lease.confirmed_ms
        heard_for_ms = max(truth.last_claim_at_ms.get(key, 0) - ms_of(lease.placed_at), 0)
        ran_ms = heard_for_ms if key in truth.lied_about else truth.ran_ms(key)
        most_ms = min(ran_ms, heard_for_ms, truth.claimed_ms[key])
        require(
            confirmed_ms <= most_ms, 2, job_id, f"{key} is confirmed for {confirmed_ms} ms, not {most_ms}"
        )
        paid = self._paid[attempt]
        right = attempt.billed_ms <= confirmed_ms and paid == cost(price, attempt.billed_ms)
        require(right, 2, job_id, f"{key} was charged {paid} for {confirmed_ms} ms at {price}")
        if attempt.reason:
            require(attempt.hold == 0, 1, job_id, f"{key} ended with {attempt.hold} still held")
            self._ended.add(attempt)
        else:
            covered = paid + attempt.hold >= cost(price, max(lease.funded_ms, confirmed_ms))
            require(covered, 1, job_id, f"the hold of {key} does not cover its time")

    def _check_placement(self, attempt):
        machine, terms, job = attempt.machine, attempt.terms, attempt.job
        claims = [each.terms.claim for each in self._store.live_on(machine)]
        require(
            fits(claims, machine.hardware, machine.policy), 4, job.id, f"{attempt.id} overfills {machine.id}"
        )
        least = (
            machine.policy.min_gpu_price_micros * len(terms.claim.gpu_uuids)
            + machine.policy.min_core_price_micros * terms.claim.millicores // 1000
        )
        earning = terms.price_micros - terms.price_micros * self._world.prices.fee_bp // 10_000
        require(earning >= least, 4, job.id, f"{machine.id} gets {earning} an hour, but asks {least}")

    def _check_pc(self, pc):
        running = [container for container in pc.containers if container.running]
        staying = [container.assignment.claim for container in running if not container.under_notice]
        everything = [container.assignment.claim for container in running]
        within = fits(staying, pc.hardware, pc.policy) and fits(everything, pc.hardware, None)
        require(within, 4, pc.id, f"it runs {[container.assignment.id for container in running]}")

    def _check_ending(self, attempt):
        key, job_id, lease, pc = (
            attempt.id,
            attempt.job.id,
            attempt.lease,
            self._world.pcs[attempt.machine.id],
        )
        if key in self._truth.lied_about:
            return
        if attempt.reported and attempt.reason is not Reason.HOST_LOST and self._truth.containers[key]:
            due_ms = min(self._truth.containers[key][-1].run_ms(), lease.funded_ms) - MAX_DELAY_MS - NOTICE_MS
            require(
                attempt.billed_ms >= due_ms, 2, job_id, f"{key} was paid {attempt.billed_ms} ms of {due_ms}"
            )
        if attempt.reason is Reason.HOST_LOST:
            troubled = pc.troubled_since(ms_of(lease.placed_at) - AFTERMATH_MS)
            require(troubled, 5, job_id, f"{key} was taken from {pc.id}, which had no fault")
            heard_now = (
                attempt.machine.link_id and self._world.time.now_ms - ms_of(lease.heard_at) < 3 * SECOND
            )
            at_work = heard_now and key in pc.journal and not pc.troubled_since(ms_of(lease.heard_at) - 1)
            taken = at_work and not attempt.reported and not lease.stop_at and self._expired(key)
            require(not taken, 5, job_id, f"{key} was taken from {pc.id}, which answers and is honest")

    def _expired(self, key):
        return any(line.detail == key and "expired" in line.kind for line in self._world.time.story[-200:])

    def _check_job(self, job):
        live = [attempt for attempt in job.attempts if not attempt.reason]
        results = [each for each in job.attempts if each.reason is Reason.EXITED and each.exit_code == 0]
        require(
            len(results) == (job.state is State.SUCCEEDED),
            3,
            job.id,
            f"{job.state}, with {len(results)} results",
        )
        for result in results:
            whole = any(container.did_its_work for container in self._truth.containers[result.id])
            require(whole, 3, job.id, f"{result.id} was accepted, but did not finish its work")
        under_way = job.state in (State.STARTING, State.RUNNING)
        require(len(live) == under_way, 5, job.id, f"it is {job.state} with {len(live)} live attempts")
        require(
            job.charged == self._paid[job],
            2,
            job.id,
            f"it cost {job.charged}, but {self._paid[job]} was paid",
        )
        promised = job.charged + sum(attempt.hold for attempt in live)
        require(job.budget is None or promised <= job.budget, 1, job.id, f"{promised} is over its budget")
        if job.state in FINAL:
            require(self._is_true(job), 5, job.id, f"it ended as {job.reason}, which is not so")
            self._ended.add(job)

    def _is_true(self, job):
        """A job that ends for a false reason is as good as lost."""
        # It stops a notice early, and a late report can leave some of its run time unconfirmed.
        too_little = cost(job.last_price, self._world.increment.ms + 2 * NOTICE_MS + MAX_DELAY_MS)
        match job.reason:
            case Reason.CANCELLED:
                return job.id in self._truth.cancelled
            case Reason.TIMED_OUT:
                ran_ms = sum(max(self._truth.ran_ms(each.id), each.billed_ms) for each in job.attempts)
                return ran_ms >= job.spec.timeout.total_seconds() * SECOND
            case Reason.BUDGET_EXHAUSTED:
                return job.budget - job.charged <= too_little
            case Reason.FUNDS_EXHAUSTED:
                return job.account.funds - job.account.held <= too_little
        return job.reason not in (None, Reason.HOST_LOST, Reason.EVICTED, Reason.WITHDRAWN)
