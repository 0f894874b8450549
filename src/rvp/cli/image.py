"""`rvp image`."""

import sys
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from rvp.cli.notices import notice
from rvp.cli.render import AsJson, cell, group, print_json, show_many
from rvp.core.units import format_size
from rvp.protocol.api import Image
from rvp.sdk.client import Client

app = group("Upload images, to run as rvp://NAME[:TAG].")

ImageName = Annotated[str, typer.Argument(metavar="NAME[:TAG]", show_default=False)]


@app.command()
def push(
    name: ImageName,
    file: Annotated[
        str | None,
        typer.Option(
            "--file", "-f", metavar="ARCHIVE", help="From `docker save`, or OCI. Default: ask Docker."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Upload an image. Layers that you uploaded before are skipped."""
    columns = (BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with Client() as client, bar:
        task = bar.add_task("", total=None)
        image = client.push_image(
            name, file, progress=lambda done, total: bar.update(task, completed=done, total=total)
        )
    if as_json:
        print_json(image)
    else:
        print(cell(image.reference))


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List your images."""
    with Client() as client:
        show_many(client.images(), as_json, _row, "No images. `rvp image push` uploads one.")


@app.command()
def rm(name: ImageName) -> None:
    """Remove an image."""
    with Client() as client:
        client.remove_image(name)
    notice(f"Image {name} is removed.")


def _row(image: Image) -> dict[str, object]:
    size = format_size(image.size)
    return {"image": image.reference, "digest": image.digest, "size": size, "pushed": image.created_at}
