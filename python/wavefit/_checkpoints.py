"""What the stored formats share: entries by key, and a state in JSON."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from wavefit._arrays import Array, Framework, dtype_name

T = TypeVar("T")
MAX_STATE_BYTES = 4096


def entry(tensors: Mapping[str, Array], key: str, framework: Framework | None = None) -> Array:
    if key not in tensors:
        raise ValueError(f"{key!r} is missing from the checkpoint")
    entry = tensors[key]
    if framework is not None:
        framework.require(entry, repr(key))
        framework.placement(entry, repr(key))
    return entry


def write_state(state: dict[str, Any], framework: Framework) -> Array:
    return framework.from_values(list(json.dumps(state).encode()), "uint8")


def read_state(
    tensors: Mapping[str, Array], key: str, framework: Framework, parse: Callable[[Any], T]
) -> T:
    """`parse` gets the fields. Errors name the entry."""
    state = entry(tensors, key, framework)
    try:
        if (dtype := dtype_name(state.dtype)) != "uint8":
            raise ValueError(f"its dtype is {dtype}, but JSON text is stored as uint8")
        if state.nbytes > MAX_STATE_BYTES:
            raise ValueError(f"it has {state.nbytes} bytes, but the limit is {MAX_STATE_BYTES}")
        return parse(json_object(bytes(state.reshape(-1).tolist())))
    except ValueError as error:
        raise ValueError(f"{key!r}: {error}") from None


def json_object(text: bytes | str, subject: str = "it") -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{subject} is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{subject} is not a JSON object")
    return fields


def require_fields(fields: dict[str, Any], expected: set[str]) -> None:
    if missing := expected - fields.keys():
        raise ValueError(f"the field {min(missing)!r} is missing")
    if unknown := fields.keys() - expected:
        raise ValueError(f"the field {min(unknown)!r} is not part of the format")
