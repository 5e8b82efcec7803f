"""A process to measure in, so that a crash or a hang costs one shape and not the sweep."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

Result = TypeVar("Result")


class Worker:
    """Starts on the first call, and again on the first after it has stopped."""

    def __init__(self, patience_seconds: float = 120) -> None:
        self._patience = patience_seconds
        self._running: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Raises what `function` raises, or RuntimeError if the process dies or hangs."""
        process, pipe = self._running = self._running or _start()
        try:
            pipe.send((function, arguments))
            if not pipe.poll(self._patience):
                self.stop()
                raise RuntimeError(f"there was no answer in {self._patience:g} seconds")
            result: Result
            result, error = pipe.recv()
        except (EOFError, ConnectionError):
            process.join(self._patience)
            self.stop()
            raise RuntimeError(f"the process ended with status {process.exitcode}") from None
        if error is not None:
            raise error
        return result

    def stop_unless(self, check: Callable[..., object], *arguments: Any) -> None:
        """Stops the process if `check` raises in it."""
        try:
            if self._running:
                self.call(check, *arguments)
        except Exception:
            self.stop()

    def stop(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # a forked child cannot use a GPU
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers that
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            # Unpickling another library's exception would import that library.
            is_builtin = type(error).__module__ == "builtins"
            pipe.send((None, error if is_builtin else RuntimeError(str(error))))
