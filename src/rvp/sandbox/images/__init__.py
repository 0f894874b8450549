"""From an image's name to a verified, scanned root file system."""

from typing import TYPE_CHECKING

from rvp.sandbox.images.errors import ImageError, ImageFetchError, ImageRejectedError
from rvp.sandbox.images.model import Image, PlatformSource, RegistrySource, ResolvedImage, ScanRules
from rvp.sandbox.images.scan import check_rules

if TYPE_CHECKING:
    from rvp.sandbox.images.store import ImageStore
else:

    def __getattr__(name):
        # The store brings in aiohttp, which would slow the start of every worker process.
        if name != "ImageStore":
            raise AttributeError(name)
        from rvp.sandbox.images.store import ImageStore

        return ImageStore


__all__ = [
    "Image",
    "ImageError",
    "ImageFetchError",
    "ImageRejectedError",
    "ImageStore",
    "PlatformSource",
    "RegistrySource",
    "ResolvedImage",
    "ScanRules",
    "check_rules",
]
