"""Lets autograd and compilers see the operations, which they cannot follow into the library."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Tracer:
    """Stands in until `wavefit.torch` puts its own here. `load` is to make that happen."""

    load: Callable[[], object]

    def is_tracing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if "torch" not in sys.modules:
            return False
        arrays = sys.modules.get("wavefit._torch_arrays")
        arrays = arrays or importlib.import_module("wavefit._torch_arrays")
        if not arrays.needs_operator((*args, *kwargs.values())):
            return False
        self.load()
        return tracer.is_tracing(args, kwargs)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def native(self, name: str, args: tuple[Any, ...]) -> Any:
        """The result of a call that is not traced, or None if no native operator serves it."""


tracer = Tracer()


def traceable(function: Function) -> Function:
    name = function.__name__

    @functools.wraps(function)
    def operation(*args: Any, **kwargs: Any) -> Any:
        if tracer.is_tracing(args, kwargs):
            return tracer.call(name, args, kwargs)
        result = None if kwargs else tracer.native(name, args)
        return function(*args, **kwargs) if result is None else result

    return cast(Function, operation)


def untraced(operation: Function) -> Function:
    """The `traceable` function itself, which always calls the library."""
    return cast(Function, vars(operation)["__wrapped__"])
