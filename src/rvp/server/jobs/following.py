"""Watching a job: the long poll for its end, and its log as server-sent events."""

import asyncio
import base64
from collections.abc import AsyncIterator
from dataclasses import dataclass

from sqlalchemy import BigInteger, case, literal, select

from rvp.host.waiting import first_of, woken
from rvp.protocol import api
from rvp.protocol.transfer import Output
from rvp.server.infra.bus import Mailbox, job_topic
from rvp.server.jobs import logs
from rvp.server.jobs.records import own_job
from rvp.server.jobs.tables import attempts, jobs, log_chunks, tasks
from rvp.server.jobs.views import show_job
from rvp.server.platform import Platform, Record, Transaction

KEEP_ALIVE_S = 15
STREAM_LIFE_S = 300  # The client then resumes, which checks its token again.
CHUNKS_PER_READ = 64


@dataclass(frozen=True)
class Position:
    """Written `attempt.offset` in an event's id."""

    attempt: int = 0
    offset: int = 0


async def _changed(mailbox: Mailbox, closing: asyncio.Event, timeout_s: float) -> None:
    await first_of(woken(mailbox.wake, timeout_s), closing.wait())


async def wait_for_end(
    platform: Platform, closing: asyncio.Event, account_id: str, job_id: str, wait_s: float
) -> api.Job:
    clock = asyncio.get_running_loop().time
    deadline = clock() + wait_s
    with platform.bus.subscribe(job_topic(job_id)) as mailbox:
        while True:
            async with platform.snapshot() as tx:
                if (
                    (await own_job(tx, account_id, job_id)).ended_at
                    or clock() >= deadline
                    or closing.is_set()
                ):
                    return await show_job(tx, job_id)
            await _changed(mailbox, closing, min(deadline - clock(), KEEP_ALIVE_S))


def _event(name: str, data: api.Reply, position: Position) -> bytes:
    body = data.model_dump_json(exclude_none=isinstance(data, api.LogEvent))
    return f"id: {position.attempt}.{position.offset}\nevent: {name}\ndata: {body}\n\n".encode()


def _log_event(chunk: Record, output: Output) -> api.LogEvent:
    event = api.LogEvent(task=chunk.position, attempt=chunk.number, stream=output.stream)
    try:
        event.text = output.data.decode()
    except UnicodeDecodeError:
        event.base64 = base64.b64encode(output.data).decode()
    return event


async def _chunks_after(tx: Transaction, job_id: str, position: Position) -> list[Record]:
    read_bytes = case((attempts.c.number == position.attempt, literal(position.offset, BigInteger)), else_=0)
    return await tx.all(
        select(log_chunks, attempts.c.number, tasks.c.position)
        .select_from(log_chunks.join(attempts).join(tasks))
        .where(
            attempts.c.job_id == job_id, attempts.c.number >= position.attempt, log_chunks.c.stop > read_bytes
        )
        .order_by(attempts.c.number, log_chunks.c.stop)
        .limit(CHUNKS_PER_READ)
    )


async def log_events(
    platform: Platform, closing: asyncio.Event, job_id: str, position: Position, *, follow: bool
) -> AsyncIterator[bytes]:
    """A log is whole before its attempt ends, so an ended job with no chunk left has said it all."""
    clock = asyncio.get_running_loop().time
    deadline, shown = clock() + STREAM_LIFE_S, None
    tried = select(tasks.c.attempts).where(tasks.c.job_id == job_id).limit(1).scalar_subquery()
    with platform.bus.subscribe(job_topic(job_id)) as mailbox:
        while clock() < deadline and not closing.is_set():
            async with platform.snapshot() as tx:
                chunks = await _chunks_after(tx, job_id, position)
                now = await tx.one(select(jobs.c.state, jobs.c.waiting, tried).where(jobs.c.id == job_id))
                caught_up = len(chunks) < CHUNKS_PER_READ
                job = await show_job(tx, job_id) if caught_up and now != shown else None
            for chunk in chunks:
                for offset, output in logs.frames(await logs.chunk_data(platform, chunk), chunk.start):
                    if chunk.number > position.attempt or offset > position.offset:
                        position = Position(chunk.number, offset)
                        yield _event("output", _log_event(chunk, output), position)
            if job:
                last, shown = job.ended_at or not follow, now
                yield _event("end" if last else "state", job, position)
                if last:
                    return
            elif not chunks:
                yield b": alive\n\n"
            if caught_up:
                await _changed(mailbox, closing, KEEP_ALIVE_S)
