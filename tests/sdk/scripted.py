"""A loopback server that answers from a script, for the faults that a real one cannot be made to show."""

import json
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

BALANCE = {"currency": "USD", "available": "1.50", "held": "0.00"}


@dataclass
class Answer:
    body: bytes = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    cut_short: bool = False  # It promises more than it sends.
    after: threading.Event | None = None


HANG_UP = Answer(status=0)


@dataclass
class Seen:
    method: str
    path: str
    headers: Message
    body: bytes


def reply(value: object, after: threading.Event | None = None) -> Answer:
    return Answer(json.dumps(value).encode(), after=after)


def problem(status: int, detail: str = "no", retry_after: str | None = None) -> Answer:
    body = {"title": "No", "status": status, "code": f"code_{status}", "detail": detail}
    return Answer(json.dumps(body).encode(), status, {"Retry-After": retry_after} if retry_after else {})


def job(state: str = "running", **fields: Any) -> dict[str, Any]:
    unset = dict.fromkeys(("name", "reason", "detail", "exit_code", "ended_at", "waiting"))
    return {
        **unset,
        "id": "job_1",
        "image": "busybox",
        "state": state,
        "cost": "0.00",
        "billed_seconds": 0,
        "created_at": "2030-01-01T00:00:00Z",
        "spec": {},
        "currency": "USD",
        "tasks": {},
        "attempts": [],
        **fields,
    }


def event(name: str, data: object, event_id: str = "") -> str:
    return f"id: {event_id}\nevent: {name}\ndata: {json.dumps(data, ensure_ascii=False)}\n\n"


def output(
    text: str, event_id: str = "", *, stream: str = "stdout", attempt: int = 1, form: str = "text"
) -> str:
    return event("output", {"task": 0, "attempt": attempt, "stream": stream, form: text}, event_id)


def end(state: str = "succeeded", **fields: Any) -> str:
    return event("end", job(state, **fields))


def events(*parts: str, cut_short: bool = False) -> Answer:
    return Answer("".join(parts).encode(), headers={"Content-Type": "text/event-stream"}, cut_short=cut_short)


class Scripted(ThreadingHTTPServer):
    """Gives its answers in turn, and once they run out hangs up on everyone."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers: deque[Answer] = deque()
        self.seen: list[Seen] = []

    def will(self, *answers: Answer) -> None:
        self.answers.extend(answers)


class _Handler(BaseHTTPRequestHandler):
    server: Scripted

    def _answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answers.popleft() if self.server.answers else HANG_UP
        self.server.seen.append(Seen(self.command, self.path.removeprefix("/api/v1"), self.headers, body))
        if answer.after:
            answer.after.wait()
        if answer is HANG_UP:
            return
        self.send_response(answer.status)
        for name, value in {**answer.headers, "Content-Length": len(answer.body) + answer.cut_short}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(answer.body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _answer

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def serving() -> Iterator[Scripted]:
    with Scripted() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
