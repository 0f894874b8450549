"""A platform, its PCs and its renters, and the means to act on them."""

from rvp.core.lifecycle import Reason
from rvp.core.metering import Increment
from rvp.core.policy import Policy
from rvp.core.pricing import DEFAULT_GPU_PRICES, PriceList
from rvp.core.spec import JobSpec
from tests.simulation.faults import FAULTS
from tests.simulation.invariants import Invariants, ViolationError, require
from tests.simulation.pc import PC
from tests.simulation.server import billing, jobs
from tests.simulation.server.process import Server
from tests.simulation.server.store import Account, Machine, Store
from tests.simulation.timeline import MINUTE, SECOND, Timeline, ms_of, span
from tests.simulation.truth import Truth

MAX_STEPS = 5_000_000


class World:
    def __init__(self, seed, increment=Increment.MINUTE, fee_bp=1500):
        self.time, self.store, self.increment = Timeline(seed), Store(), increment
        self.prices = PriceList(10_000, 2000, DEFAULT_GPU_PRICES, 10_000, fee_bp)
        self.truth = Truth(self.time)
        self.invariants = Invariants(self)
        self.pcs = {}
        self._at_fault = set()
        self._requests = []
        self.start_server()
        self.time.after(SECOND, self._send_requests)

    def start_server(self):
        self.server = Server(self.time, self.store, self.prices, self.increment)

    def add_pc(self, hardware, **rules):
        key = f"pc_{len(self.pcs)}"
        self.store.insert(Machine(key, hardware, Policy(**rules)), self.store.machines)
        pc = self.pcs[key] = PC(self, key, hardware, Policy(**rules))
        pc.start_agent()
        return pc

    def add_renter(self, funds):
        accounts = self.store.accounts
        account = self.store.insert(Account(f"renter_{len(accounts)}", self.time.now), accounts)
        self.credit(account, funds)
        return account

    def credit(self, account, amount):
        self.time.tell(account.id, "credited", str(amount))
        self.truth.paid_in[account.id] += amount
        billing.credit(self.server, account, amount)

    def submit(self, account, program, **spec):
        job = jobs.submit(self.server, account, JobSpec(image="simulated", **spec))
        self.truth.programs[job.id] = program
        self.time.tell(job.id, "submitted", f"by {account.id}, {spec}, {program}")
        return job

    def cancel(self, job):
        self.truth.cancelled.add(job.id)
        jobs.stop_job(self.server, job, Reason.CANCELLED)

    def request(self, subject, action, *args, repeatable=True):
        """A client retries until the server is there, and again if the reply was lost."""
        self._requests.append((subject, action, args, repeatable))

    def _send_requests(self):
        if self._requests and self.server.running:
            subject, action, args, repeatable = self._requests.pop(0)
            action(*args)
            if repeatable and self.time.chance(0.5):
                with self.invariants.repeating(subject, "a request"):
                    action(*args)
        self.time.after(10 if self._requests and self.server.running else SECOND, self._send_requests)

    def begin(self, fault, pc=None):
        """Returns what mends the fault; None if that part is at fault already."""
        subject = pc.id if pc else "platform"
        if (subject, fault.part) in self._at_fault:
            return None
        self._at_fault.add((subject, fault.part))
        self.time.tell(subject, fault.name)
        blamed = pc and not fault.blameless
        if blamed:
            pc.troubles += 1
        course = fault.happen(pc or self)
        next(course)

        def mend():
            self.time.tell(subject, "mended", fault.name)
            self._at_fault.remove((subject, fault.part))
            next(course, None)
            if blamed:
                pc.trouble_ended()

        return mend

    def strike(self, name, pc, for_ms):
        """None lasts for ever."""
        if (mend := self.begin(FAULTS[name], pc)) and for_ms is not None:
            self.time.after(for_ms, mend)

    def run_until(self, condition):
        while not condition():
            require(self.time.steps < MAX_STEPS, 5, "platform", f"it is not done after {MAX_STEPS} steps")
            self.time.step()
            self.invariants.check()

    def run_for(self, duration_ms):
        over = []
        self.time.after(duration_ms, over.append, True)
        self.run_until(lambda: over)

    def run_out(self, patience_ms):
        """Until every job has ended and every PC is clear. Run time is progress, and timeouts bound it."""
        progress, since_ms = None, 0
        while waiting := self._unfinished():
            store = self.store
            current = len(waiting), sum(attempt.lease.confirmed_ms for attempt in store.attempts.values())
            if current != progress:
                progress, since_ms = current, self.time.now_ms
            rests = [each.conduct.resting_until for each in store.machines.values()]
            if self.time.now_ms > max([since_ms, *map(ms_of, filter(None, rests))]) + patience_ms:
                raise ViolationError(
                    5, waiting[0], f"it is stuck: nothing has happened for {span(patience_ms)}"
                )
            self.run_for(MINUTE // 6)

    def _unfinished(self):
        return [
            *(key for key in self.truth.programs if not self.store.jobs[key].reason),
            *(pc.id for pc in self.pcs.values() if pc.journal),
            *(request[0] for request in self._requests),
        ]

    def story_of(self, subject):
        """All that was told of it, and of the platform, its renter and its PCs while they mattered to it."""
        story, about = self.time.story, {subject, "platform"}
        first_ms = 0
        if job := self.store.jobs.get(subject):
            about |= {job.account.id, *(attempt.machine.id for attempt in job.attempts)}
            first_ms = ms_of(job.queued_at) - MINUTE
        return [line for line in story if line.subject in about and line.at_ms >= first_ms]
