"""RVP: run Docker images on the idle GPUs and CPUs of home PCs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rvp.core.errors import RvpError
    from rvp.sdk.client import AsyncClient, Client

__all__ = ["AsyncClient", "Client", "RvpError"]

_HOMES = {"AsyncClient": "rvp.sdk.client", "Client": "rvp.sdk.client", "RvpError": "rvp.core.errors"}

if not TYPE_CHECKING:  # Type checkers would otherwise accept any name.

    def __getattr__(name: str) -> object:
        """Imports on first use: the agent lives in this package too, and must stay small."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
