"""Reads and writes the entries that bitsandbytes saves for one 4-bit weight."""

import math
from collections.abc import Container, Mapping
from typing import Any

from wavefit import _abi
from wavefit._arrays import Array, dtype_name
from wavefit._checkpoints import entry, read_state, require_fields, write_state
from wavefit._format4bit import CODEBOOKS, NESTED_BLOCKS, Format4bit, check_block_size, check_code
from wavefit._frameworks import framework_of

_FLOAT32_MAX = 3.4028234663852886e38

_ARRAY_SUFFIXES = {
    "packed": "",
    "absmax": ".absmax",
    "nested_absmax": ".nested_absmax",
    "nested_code": ".nested_quant_map",
}
_CODEBOOK_SUFFIX = ".quant_map"
_STATE_SUFFIXES = {code: f".quant_state.bitsandbytes__{code}" for code in CODEBOOKS}
_PLAIN_FIELDS = {"quant_type", "blocksize", "dtype", "shape"}
_NESTED_FIELDS = {"nested_blocksize", "nested_dtype", "nested_offset"}


def entries(tensors: Container[str], key: str) -> list[str]:
    """Those of the keys of `tensors` that can belong to the weight `key`."""
    suffixes = [*_ARRAY_SUFFIXES.values(), _CODEBOOK_SUFFIX, *_STATE_SUFFIXES.values()]
    return [key + suffix for suffix in suffixes if key + suffix in tensors]


def state_key(key: str, code: str) -> str:
    """That of the entry with the JSON."""
    return key + _STATE_SUFFIXES[code]


def write(form: Format4bit, arrays: Mapping[str, Array], key: str) -> dict[str, Array]:
    framework = framework_of(arrays["packed"], "the weight")
    state: dict[str, Any] = {
        "quant_type": form.code,
        "blocksize": form.block_size,
        "dtype": form.dtype,
        "shape": list(form.shape),
    }
    if form.nested:
        state["nested_blocksize"] = NESTED_BLOCKS
        state["nested_dtype"] = "float32"
        state["nested_offset"] = arrays["nested_offset"].item()
    device = framework.placement(arrays["packed"], "the weight").device
    saved = {
        key + suffix: arrays[name] for name, suffix in _ARRAY_SUFFIXES.items() if name in arrays
    }
    saved[key + _CODEBOOK_SUFFIX] = framework.from_values(CODEBOOKS[form.code], "float32", device)
    saved[state_key(key, form.code)] = write_state(state, framework)
    return saved


def read(tensors: Mapping[str, Array], key: str) -> tuple[Format4bit, dict[str, Array]]:
    """Checks every entry, and only then moves or allocates anything."""
    packed = entry(tensors, key)
    framework = framework_of(packed, repr(key))
    placement = framework.placement(packed, repr(key))
    json_key, code = _find_state(tensors, key)
    form, offset = read_state(tensors, json_key, framework, lambda x: _parse_state(x, code))

    needs = form.arrays()
    arrays = {}
    for name, suffix in _ARRAY_SUFFIXES.items():
        if name in needs:
            arrays[name] = entry(tensors, key + suffix, framework)
            _check_array(arrays[name], key + suffix, *needs[name], form, json_key, name == "packed")
        elif key + suffix in tensors:
            raise ValueError(f"{json_key!r} has no nested fields, but {key + suffix!r} is present")
    _check_codebook(entry(tensors, key + _CODEBOOK_SUFFIX, framework), key + _CODEBOOK_SUFFIX, code)

    for name, array in arrays.items():
        if framework.placement(array, repr(key + _ARRAY_SUFFIXES[name])).id != placement.id:
            array = framework.copy(array, placement.device)
        array = framework.dense(array, array.itemsize)
        column = framework.relabel(array, dtype_name(array.dtype))
        arrays[name] = column if name == "packed" else column.reshape(-1)
    if form.nested:
        arrays["nested_offset"] = framework.from_values([offset], "float32", placement.device)
    return form, arrays


def _find_state(tensors: Mapping[str, Array], key: str) -> tuple[str, str]:
    keys = {key + suffix: code for code, suffix in _STATE_SUFFIXES.items()}
    found = [name for name in keys if name in tensors]
    first, second = keys
    if not found:
        raise ValueError(f"{first!r} (or {second!r}) is missing from the checkpoint")
    if len(found) > 1:
        raise ValueError(f"the checkpoint has both {first!r} and {second!r}")
    return found[0], keys[found[0]]


def _parse_state(fields: dict[str, Any], code: str) -> tuple[Format4bit, float]:
    nested = not _NESTED_FIELDS.isdisjoint(fields)
    require_fields(fields, _PLAIN_FIELDS | _NESTED_FIELDS if nested else _PLAIN_FIELDS)

    def require(field: str, holds: bool, rule: str) -> None:
        if not holds:
            raise ValueError(f"{field} is {fields[field]!r}, but must be {rule}")

    shape, dtype, offset = fields["shape"], fields["dtype"], fields.get("nested_offset", 0.0)
    require(
        "quant_type",
        check_code(fields["quant_type"], "quant_type") == code,
        f"{code!r}, as in its key",
    )
    require("dtype", dtype in tuple(_abi.FLOAT_DTYPES), "bfloat16, float16 or float32")
    sizes = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
    require("shape", sizes, "a list of sizes")
    if nested:
        require("nested_blocksize", fields["nested_blocksize"] == NESTED_BLOCKS, "256")
        require("nested_dtype", fields["nested_dtype"] == "float32", "'float32'")
        # A weight that holds NaN or infinity saves an offset that is not finite.
        number = type(offset) is float or (type(offset) is int and abs(offset) < _FLOAT32_MAX)
        require(
            "nested_offset",
            number and not _FLOAT32_MAX < abs(offset) < math.inf,
            "a float32 number",
        )
    block_size = check_block_size(fields["blocksize"], "blocksize")
    return Format4bit(tuple(shape), dtype, code, block_size, nested), float(offset)


def _check_array(
    array: Array, key: str, length: int, dtype: str, form: Format4bit, json_key: str, raw: bool
) -> None:
    """A `raw` array may hold its bytes under any dtype."""
    if not raw and dtype_name(array.dtype) != dtype:
        raise ValueError(f"{key!r} is {dtype_name(array.dtype)}, but must be {dtype}")
    found, unit = (array.nbytes, "bytes") if raw else (math.prod(array.shape), "values")
    if found != length:
        raise ValueError(
            f"{key!r} has {found} {unit}, but needs {length} for the shape {list(form.shape)} "
            f"and block size {form.block_size} in {json_key!r}"
        )


def _check_codebook(codebook: Array, key: str, code: str) -> None:
    """Kernels have the values built in, so other values would be misread. Rounded ones pass."""
    if math.prod(codebook.shape) != 16:
        raise ValueError(f"{key!r} has {math.prod(codebook.shape)} values, but needs 16")
    for index, (found, expected) in enumerate(
        zip(codebook.reshape(-1).tolist(), CODEBOOKS[code], strict=True)
    ):
        if not abs(found - expected) <= 2**-8:
            raise ValueError(f"{key!r} has {found:.6g} at {index}, but {code} has {expected:.6g}")
