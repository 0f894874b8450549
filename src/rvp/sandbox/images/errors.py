"""Why an image cannot run, sorted by whose fault that is."""

from collections.abc import Iterator
from contextlib import contextmanager

from rvp.core.errors import InvalidInputError, RvpError


class ImageError(RvpError):
    """The image's fault. No other machine would do better."""


class ImageFetchError(RvpError):
    """The network's or this machine's fault. It may work later, or elsewhere."""


class ImageRejectedError(RvpError):
    """A file in the image matches a scan rule."""

    def __init__(self, image: str, rule: str, path: str, layer: str) -> None:
        super().__init__(
            f"Image {image} is refused: {path!r} in layer {layer} matches the rule {rule}. "
            "Build it without that file, or ask the platform's admin."
        )
        self.rule = rule
        self.path = path
        self.layer = layer


@contextmanager
def naming(image: str) -> Iterator[None]:
    """Put the image's name in front of whatever goes wrong, and sort the errors that are not yet sorted."""
    try:
        yield
    except (ImageError, InvalidInputError) as error:
        raise ImageError(f"Image {image}: {error}") from None
    except ImageFetchError as error:
        raise ImageFetchError(f"Image {image}: {error}") from None
    except OSError as error:
        raise ImageFetchError(f"Image {image}: This machine cannot store it ({error.strerror}).") from error
