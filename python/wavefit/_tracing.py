"""Lets a compiler trace the operations, which it cannot follow into the library."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Tracer:
    """Idle, until `wavefit.torch` puts one that knows PyTorch's compiler in its place."""

    def is_tracing(self, args: tuple[Any, ...]) -> bool:
        return False

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


tracer = Tracer()


def traceable(function: Function) -> Function:
    name = function.__name__

    @functools.wraps(function)
    def operation(*args: Any, **kwargs: Any) -> Any:
        if tracer.is_tracing(args):
            return tracer.call(name, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, operation)


def untraced(operation: Function) -> Function:
    """The `traceable` function itself, which always calls the library."""
    return cast(Function, vars(operation)["__wrapped__"])
