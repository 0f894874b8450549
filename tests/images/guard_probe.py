"""Runs in an empty network namespace. Prints, for each way to name a host, whether the store dialled it."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

from aiohttp import web

from rvp.core.errors import RvpError
from rvp.sandbox.images import ImageStore, RegistrySource, fetch
from rvp.sandbox.network import addresses
from tests.images.front import Front

PRIVATE, LINK_LOCAL, OWN_PUBLIC = "10.9.8.7", "169.254.7.7", "11.1.1.1"


async def probe(folder: Path, guarded: bool) -> dict[str, list[object]]:
    dialled = 0

    def count(_reader, writer):
        nonlocal dialled
        dialled += 1
        writer.close()

    async def lead_on(request):
        _, _, way, scheme, host, *_ = request.path.split("/")
        if way == "redirect":
            return web.Response(status=302, headers={"Location": f"{scheme}://{host}:5000/"})
        return web.Response(
            status=401, headers={"WWW-Authenticate": f'Bearer realm="{scheme}://{host}:5000/"'}
        )

    listeners = [await asyncio.start_server(count, "0.0.0.0", port) for port in (5000, 25)]
    front = Front()
    front.hook = lead_on
    await front.start()
    store = ImageStore(folder / "lax", max_bytes=10**6, allow_loopback=True)
    strict = ImageStore(folder / "strict", max_bytes=10**6, allow_loopback=not guarded)
    cases = {
        "private": (store, f"{PRIVATE}:5000/a"),
        "link-local": (store, f"{LINK_LOCAL}:5000/a"),
        "own public address": (store, f"{OWN_PUBLIC}:5000/a"),
        "redirect": (store, f"{front.host}/redirect/https/{PRIVATE}"),
        "realm": (store, f"{front.host}/realm/https/{PRIVATE}"),
        "loopback": (strict, "127.0.0.1:5000/a"),
        "name of loopback": (strict, "localhost:5000/a"),
        "plain http": (store, f"{front.host}/redirect/http/{OWN_PUBLIC}"),
        "mail port": (store, "127.0.0.1:25/a"),
    }
    results = {}
    for name, (used, reference) in cases.items():
        dialled = 0
        try:
            await used.resolve(RegistrySource(reference))
        except RvpError as error:
            results[name] = [dialled > 0, type(error).__name__]
    for listener in listeners:
        listener.close()
    await asyncio.gather(store.close(), strict.close(), front.stop())
    return results


def main() -> None:
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "this needs a namespace with no routes"
    script = "link set lo up\n" + "".join(
        f"addr add {a}/32 dev lo\n" for a in (PRIVATE, LINK_LOCAL, OWN_PUBLIC)
    )
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)
    fetch.MAX_TRIES = 1
    guarded = asyncio.run(probe(Path(sys.argv[1]), guarded=True))
    addresses.forbidden_reason = lambda address: None
    print(json.dumps([guarded, asyncio.run(probe(Path(sys.argv[1]), guarded=False))]))


if __name__ == "__main__":
    main()
