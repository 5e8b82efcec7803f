"""Loads libwavefit, and turns its statuses into exceptions."""

import sys
from ctypes import CDLL, POINTER, c_char_p, c_float, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any, TypeVar

from wavefit import _abi

T = TypeVar("T")
_LIBRARY = "lib/libwavefit.so.0"


def _find_prefix() -> Path:
    # An editable install keeps the built files in another folder of the package's path.
    folders = [Path(folder) for folder in sys.modules["wavefit"].__path__]
    for folder in folders:
        if (folder / _LIBRARY).exists():
            return folder
    raise ImportError(f"{_LIBRARY} is not in {folders[0]}; install wavefit with pip")


_PREFIX = _find_prefix()
lib = CDLL(str(_PREFIX / _LIBRARY))


def _declare(name: str, *arguments: Any, result: Any = c_int32) -> Any:
    function = getattr(lib, f"wavefit_{name}")
    function.argtypes, function.restype = arguments, result
    return function


# A struct that is packed into bytes passes as a c_char_p.
_PACKED, _SIZE, _TABLE = c_char_p, POINTER(c_size_t), POINTER(_abi.TuningTable)
_OPERANDS: dict[str, list[Any]] = {
    "quantize_4bit": [_PACKED] * 2,
    "quantize_8bit": [_PACKED, c_int32, _PACKED, _PACKED],
    "gemm_list": [c_size_t, *[_PACKED] * 4],
    **{name: [_PACKED] * 4 for name in ("gemm", "gemm_4bit")},
    **{name: [_PACKED] * 5 for name in ("grouped_gemm", "grouped_gemm_4bit")},
    **{name: [_PACKED] * 6 for name in ("scaled_gemm", "gemm_8bit")},
    **{name: [_PACKED] * 7 for name in ("grouped_scaled_gemm", "grouped_gemm_8bit")},
    **{name: [_PACKED] * 7 for name in ("decode_attention", "moe")},
    "moe_backward": [_PACKED] * 8,
    "merged_gemm_4bit": [_PACKED, c_size_t, *[POINTER(_PACKED)] * 2, _PACKED],
}
WITH_WORKSPACE = {
    name: (_declare(f"{name}_workspace", *each, _PACKED, _SIZE), _declare(name, *each, _PACKED))
    for name, each in _OPERANDS.items()
}
"""The workspace query of each operation that has one, and the operation."""

_declare("version", result=c_char_p)
_declare("last_error", result=c_char_p)
_declare("device_count", c_int32, POINTER(c_int32))
_declare("describe_device", _abi.Device, POINTER(_abi.DeviceInfo))
_declare("init", _abi.Device)
_declare("read_memory", _abi.Device, _abi.Buffer, c_void_p)
_declare("fp8_dtype", c_char_p, POINTER(c_int32))
_declare("dequantize_4bit", *[_PACKED] * 3)
_declare("weight_4bit_bytes", _PACKED, _SIZE)
_declare("pack", *[_PACKED] * 3)
_declare("unpack", *[_PACKED] * 3)
_declare("cut_shard", _PACKED, c_void_p, _PACKED, _PACKED)
_declare("preshuffled_bytes", _PACKED, _SIZE)
_declare("preshuffle", *[_PACKED] * 3)
_declare("unshuffle", *[_PACKED] * 3)
_declare("to_fnuz", *[_PACKED] * 5)
_declare("transpose", _PACKED, POINTER(c_int32), _PACKED, _PACKED)
_declare("cast_transpose", *[_PACKED] * 6)
_declare("rms_norm", _PACKED, _PACKED, c_float, *[_PACKED] * 3)
_declare("swiglu", *[_PACKED] * 5)
_declare("plan_create", _PACKED, c_char_p, POINTER(POINTER(_abi.Plan)))
_declare("plan_destroy", POINTER(_abi.Plan), result=None)
_declare("code_object", c_char_p, c_char_p, POINTER(c_void_p), POINTER(c_size_t))
_declare("draw_tiles", c_char_p, c_char_p, c_int32, POINTER(c_char_p))
_declare("simulation_create", c_char_p, POINTER(c_void_p))
_declare("simulation_select", c_void_p, result=c_void_p)
_declare("simulation_set_compute_units", c_void_p, c_int32)
_declare("simulation_report", c_void_p, POINTER(POINTER(_abi.Report)))
_declare("simulation_destroy", c_void_p, result=None)
_declare("tuning_table_read", c_char_p, POINTER(_TABLE))
_declare("tuning_table_destroy", _TABLE, result=None)
_declare("trial_create", c_char_p, c_char_p, POINTER(c_void_p))
_declare("trial_select", c_void_p, result=c_void_p)
_declare("trial_candidates", c_void_p, POINTER(_TABLE))
_declare("trial_destroy", c_void_p, result=None)

_EXCEPTIONS = {
    _abi.INVALID_VALUE: ValueError,
    _abi.INVALID_TYPE: TypeError,
    _abi.SHORT_WORKSPACE: ValueError,
}


def last_error() -> str:
    return bytes(lib.wavefit_last_error()).decode(errors="replace")


def check(status: int) -> None:
    if status:
        raise _EXCEPTIONS.get(status, RuntimeError)(last_error())


def c_text(value: object, name: str) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}, but must be a string")
    return value.encode(errors="replace").replace(b"\0", b"\\0")


def version() -> str:
    return bytes(lib.wavefit_version()).decode()


def cmake_prefix() -> Path:
    """The folder to put on CMAKE_PREFIX_PATH, for `find_package(wavefit)`."""
    return _PREFIX


def copy_struct(kind: type[T], struct: Any) -> T:
    """Into a dataclass whose fields have the same names."""
    return kind(**{name: read_field(struct, name) for name in kind.__annotations__})


def read_field(struct: Any, name: str) -> Any:
    """An array such as `reasons` has its length in `reason_count`."""
    value = getattr(struct, name)
    if not hasattr(struct, count := f"{name[:-1]}_count"):
        return _decoded(value)
    items = value[: getattr(struct, count)]
    if value._type_ is _abi.Parameter:
        return {_decoded(item.name): item.value for item in items}
    return list(map(_decoded, items))


def _decoded(value: Any) -> Any:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
