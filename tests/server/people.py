"""Callers of the REST API, over plain HTTPS so that a test sees exactly what the server answers."""

import base64
import io
import json
from dataclasses import dataclass
from decimal import Decimal

from yarl import URL

from rvp.core import oci
from rvp.protocol.api import PREFIX

IMAGE = "registry.test/team/app:1"


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes

    @property
    def text(self):
        return self.body.decode(errors="replace")

    @property
    def json(self):
        return json.loads(self.body) if self.body else None


async def exchange(site, method, url, token=None, headers=None, data=None, **options):
    headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
    data = io.BytesIO(data) if isinstance(data, bytes) else data
    async with site.http.request(
        method, URL(url, encoded=True), headers=headers, data=data, allow_redirects=False, **options
    ) as response:
        return Answer(response.status, response.headers, await response.read())


def image_blobs(layer=b"a layer", architecture="amd64", **config):
    """The layer, config and manifest of an image. The server does not look inside a layer."""
    rootfs = {"diff_ids": [oci.digest_of(layer)]}
    config = json.dumps({"architecture": architecture, "os": "linux", "rootfs": rootfs, **config}).encode()
    manifest = oci.Manifest(
        oci.Descriptor(oci.digest_of(config), len(config), oci.OCI_CONFIG),
        (oci.Descriptor(oci.digest_of(layer), len(layer), oci.OCI_LAYER),),
    )
    return [layer, config, oci.encode_manifest(manifest)]


class Person:
    def __init__(self, site, token, user=None):
        self.site, self.token = site, token
        self.email, self.account_id = (user.email, user.account_id) if user else (None, None)

    async def ask(self, method, path, body=None, **options):
        return await exchange(
            self.site, method, self.site.url + PREFIX + path, self.token, json=body, **options
        )

    async def call(self, method, path, body=None, **options):
        answer = await self.ask(method, path, body, **options)
        assert answer.status < 300, answer.text
        return answer.json

    async def refusal(self, method, path, body=None, **options):
        """As `STATUS CODE: DETAIL`."""
        answer = await self.ask(method, path, body, **options)
        assert answer.headers["Content-Type"] == "application/problem+json", answer.text
        assert answer.json["status"] == answer.status
        return f"{answer.status} {answer.json['code']}: {answer.json['detail']}"

    async def get(self, path, **query):
        return await self.call("GET", path, params=query)

    async def post(self, path, body=None):
        return await self.call("POST", path, body)

    async def items(self, path, **query):
        return (await self.get(path, **query))["items"]

    async def queue(self, **spec):
        return Job(self, (await self.post("/jobs", {"image": IMAGE, **spec}))["id"])

    async def run(self, **spec):
        job = await self.queue(**spec)
        await self.site.settle()
        return job

    async def balance(self):
        """Available, and held."""
        found = await self.get("/balance")
        return Decimal(found["available"]), Decimal(found["held"])

    async def earned(self):
        return Decimal((await self.get("/earnings"))["total"])

    async def upload(self, data):
        return (await self.call("PUT", f"/blobs/{oci.digest_of(data)}", data=data))["digest"]

    async def push(self, name, layer=b"a layer"):
        digests = [await self.upload(blob) for blob in image_blobs(layer)]
        return await self.post("/images", {"name": name, "digest": digests[-1]})


def parse_events(text):
    """Server-sent events as (id, name, data), without the comments."""
    fields = (
        dict(line.split(": ", 1) for line in block.split("\n")) for block in text.split("\n\n") if block
    )
    return [(found["id"], found["event"], json.loads(found["data"])) for found in fields if "id" in found]


def output_of(events, stream=None):
    return b"".join(
        data["text"].encode() if "text" in data else base64.b64decode(data["base64"])
        for _, name, data in events
        if name == "output" and stream in (None, data["stream"])
    )


class Job:
    def __init__(self, owner, job_id):
        self.owner, self.id, self.path = owner, job_id, f"/jobs/{job_id}"

    async def show(self):
        return await self.owner.get(self.path)

    async def state(self):
        return (await self.show())["state"]

    async def ending(self):
        shown = await self.show()
        return shown["state"], shown["reason"]

    async def cost(self):
        return Decimal((await self.show())["cost"])

    async def waiting(self):
        return (await self.show())["waiting"]

    async def attempts(self, *keys):
        rows = [tuple(attempt[key] for key in keys) for attempt in (await self.show())["attempts"]]
        return [row[0] for row in rows] if len(keys) == 1 else rows

    async def history(self):
        return await self.owner.items(self.path + "/history")

    async def cancel(self):
        await self.owner.post(self.path + "/cancel")
        await self.owner.site.settle()

    async def events(self, after=None):
        answer = await self.owner.ask("GET", self.path + "/logs", headers=after and {"Last-Event-ID": after})
        assert answer.status == 200, answer.text
        return parse_events(answer.body.decode())

    async def log(self, stream=None):
        return output_of(await self.events(), stream)
