"""Lets a method be written once, as async, and be called plainly on `Client` or awaited on `AsyncClient`."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from functools import wraps
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from rvp.sdk.session import Session
from rvp.sdk.wire import Awaiting, Blocking, finish

P = ParamSpec("P")
T = TypeVar("T")
Mode = TypeVar("Mode", bound=Blocking | Awaiting)


class Resource(Generic[Mode]):
    """`Mode` tells a type checker which form its operations take."""

    def __init__(self, session: Session) -> None:
        self._session = session


class Operation(Generic[P, T]):
    """Decorates a coroutine method."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        @wraps(method)
        def blocking(resource: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return finish(method(resource, *args, **kwargs))

        self._awaiting, self._blocking = method, blocking

    @overload
    def __get__(self, resource: Resource[Blocking], owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, resource: Resource[Awaiting], owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, resource: Resource[Any] | None, owner: type) -> Callable[..., object]:
        return _bind(resource, self._blocking, self._awaiting)


class Iteration(Generic[P, T]):
    """Decorates a method that gives an async generator."""

    def __init__(self, method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]]) -> None:
        @wraps(method)
        def blocking(resource: Any, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
            return _iterate(method(resource, *args, **kwargs))

        self._awaiting, self._blocking = method, blocking

    @overload
    def __get__(self, resource: Resource[Blocking], owner: type) -> Callable[P, Generator[T, None, None]]: ...
    @overload
    def __get__(self, resource: Resource[Awaiting], owner: type) -> Callable[P, AsyncGenerator[T, None]]: ...
    def __get__(self, resource: Resource[Any] | None, owner: type) -> Callable[..., object]:
        return _bind(resource, self._blocking, self._awaiting)


def _bind(
    resource: Resource[Any] | None, blocking: Callable[..., object], awaiting: Callable[..., object]
) -> Callable[..., object]:
    if resource is None:
        return blocking  # For `help()` on the class.
    return MethodType(blocking if isinstance(resource._session.wire, Blocking) else awaiting, resource)


def _iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    async def step() -> T:  # So that even the first `anext` is made under `finish`, hidden from any loop.
        return await anext(items)

    try:
        while True:
            yield finish(step())
    except StopAsyncIteration:
        return
    finally:
        finish(items.aclose())
