"""A weight's codes and scales before they are packed: their checks, and their state dict."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from wavefit._arrays import Array, dtype_name, float_dtype_name
from wavefit._checkpoints import entry, read_state, require_fields, write_state
from wavefit._checks import one_of
from wavefit._frameworks import framework_of
from wavefit._packed_format import (
    FP4_GROUPS,
    FP4_SCALES,
    GROUP_MULTIPLE,
    PACKED_CODES,
    PackedFormat,
    Parts,
    checked_size,
)

STATE_VERSION = 1
STATE_SUFFIX = ".packed_state"
SUFFIXES = {name: "" if name == "codes" else f".{name}" for name in Parts._fields}
_E4M3_NAN = 0x7F


@dataclass(frozen=True)
class PlainWeight:
    """Its parts agree with its format. With `nibbles`, a byte holds two codes."""

    form: PackedFormat
    parts: Parts
    nibbles: bool

    @classmethod
    def of(
        cls, parts: Parts, code: str, group_size: int | None = None, k: int | None = None
    ) -> "PlainWeight":
        """From the arguments of `pack_4bit`."""
        framework = framework_of(parts.codes, "codes")
        framework.require(parts.scales, "scales")
        for name, x in parts._asdict().items():
            if x is not None and name != "global_scale":
                framework.require(x, name)
        form = _format_of(parts, code, group_size, k)
        if code == "nvfp4":
            parts = parts._replace(global_scale=_for_each_row(parts))
        elif parts.global_scale is not None:
            raise ValueError(f"global_scale is given, but is for nvfp4, not {code}")
        plain = cls(form, parts, k is not None)
        plain._check_arrays({name: name for name in Parts._fields})
        return plain

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Array], key: str) -> "PlainWeight":
        framework = framework_of(entry(tensors, key), repr(key))
        form = read_state(tensors, key + STATE_SUFFIX, framework, _parse_state)
        nibbles = form.bits == 4
        arrays = {
            name: entry(tensors, key + SUFFIXES[name], framework) for name in form.arrays(nibbles)
        }
        if form.code == "nvfp4" and dtype_name(arrays["scales"].dtype) == "uint8":
            arrays["scales"] = _relabelled(arrays["scales"], form.scale_dtype)
        plain = cls(form, Parts(**arrays), nibbles)
        plain._check_arrays({name: repr(key + suffix) for name, suffix in SUFFIXES.items()})
        return plain

    def state_dict(self, key: str) -> dict[str, Array]:
        form, arrays = self.form, self.parts._asdict()
        if form.code == "nvfp4":  # PyTorch cannot unpickle an FP8 tensor
            arrays["scales"] = _relabelled(arrays["scales"], "uint8")
        state = {
            "version": STATE_VERSION,
            "format": form.label,
            "shape": list(form.shape),
            "group_size": form.block_size,
        }
        entries = {key + SUFFIXES[name]: x for name, x in arrays.items() if x is not None}
        text = write_state(state, framework_of(self.parts.codes, "codes"))
        return entries | {key + STATE_SUFFIX: text}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.form.shape

    def to(self, device: Any) -> "PlainWeight":
        """For tensors."""
        parts = Parts(*(x if x is None else x.to(device) for x in self.parts))
        return PlainWeight(self.form, parts, self.nibbles)

    def check_values(self) -> None:
        """What the library would pack without a word. On a GPU this waits for the stream."""
        form, (codes, scales, zeros, global_scale, order) = self.form, self.parts
        if 0 in form.shape:
            return
        for name, x in (("codes", None if self.nibbles else codes), ("zeros", zeros)):
            if form.bits == 4 and x is not None and (top := int(x.max())) > 15:
                raise ValueError(f"{name} holds {top}, but must be from 0 to 15")
        if global_scale is not None:
            if int(_relabelled(scales, "uint8").max()) >= _E4M3_NAN:
                raise ValueError("scales holds a NaN or a negative value, which NVFP4 has not")
            if not ((global_scale >= 0) & (global_scale < float("inf"))).all():
                raise ValueError("global_scale must be finite and not negative")
        if order is not None:
            k = form.shape[-1]
            for row in order.reshape(-1, k):
                if sorted(row.tolist()) != list(range(k)):
                    raise ValueError(f"order must hold each column from 0 to {k - 1} once")

    def _check_arrays(self, names: Mapping[str, str]) -> None:
        for field, (shape, dtype) in self.form.arrays(self.nibbles).items():
            x, name = getattr(self.parts, field), names[field]
            if dtype_name(x.dtype) != dtype:
                raise TypeError(f"{name} is {dtype_name(x.dtype)}, but must be {dtype}")
            if tuple(x.shape) != shape:
                raise ValueError(
                    f"{name} has shape {list(x.shape)}, but must have {list(shape)} for a weight "
                    f"of {list(self.shape)} in groups of {self.form.block_size}"
                )


def entries(tensors: Container[str], key: str) -> list[str]:
    """Those that are present of a state dict's entries for the weight `key`."""
    possible = (key + suffix for suffix in (*SUFFIXES.values(), STATE_SUFFIX))
    return [each for each in possible if each in tensors]


def _relabelled(scales: Array, dtype: str) -> Array:
    return framework_of(scales, "scales").relabel(scales, dtype).reshape(scales.shape)


def _format_of(parts: Parts, code: str, group_size: int | None, k: int | None) -> PackedFormat:
    codes, scales = parts.codes, parts.scales
    if codes.ndim not in (2, 3) or scales.ndim != codes.ndim:
        raise ValueError(
            f"codes and scales have shapes {list(codes.shape)} and {list(scales.shape)}, "
            "but both must have two axes, or three"
        )
    columns = codes.shape[-1] if k is None else checked_size(k, "k", 0)
    if group_size is None:
        group_size = FP4_GROUPS.get(code) or _even_group(columns, scales.shape[-1])
    form = PackedFormat(
        (*codes.shape[:-1], columns),
        code,
        checked_size(group_size, "group_size"),
        FP4_SCALES.get(code) or float_dtype_name(scales.dtype, "scales"),
        parts.zeros is not None,
        parts.order is not None,
    )
    form.nbytes()  # the library has the rules for groups and sizes
    return form


def _even_group(columns: int, groups: int) -> int:
    if columns and (groups == 0 or columns % groups):
        raise ValueError(
            f"scales has {groups} groups, which do not divide K = {columns}; if the last is "
            "short, give group_size"
        )
    return columns // groups if columns else GROUP_MULTIPLE


def _for_each_row(parts: Parts) -> Array:
    framework, given = framework_of(parts.codes, "codes"), parts.global_scale
    shape = tuple(parts.codes.shape[:-1])
    rows = framework.empty(shape, "float32", framework.placement(parts.codes, "codes").device)
    if given is not None and not isinstance(given, int | float):
        framework.require(given, "global_scale")
        float_dtype_name(given.dtype, "global_scale")
        if tuple(given.shape) not in ((), (1,), (*shape[:-1], 1), shape):
            raise ValueError(
                f"global_scale has shape {list(given.shape)}, but must have "
                f"{[*shape[:-1], 1]} or {list(shape)}"
            )
    rows[...] = 1 if given is None else given
    return rows


def _parse_state(fields: dict[str, Any]) -> PackedFormat:
    version = fields.get("version")
    if type(version) is not int or version != STATE_VERSION:
        raise ValueError(f"version is {version!r}, but this wavefit reads {STATE_VERSION}")
    require_fields(fields, {"version", "format", "shape", "group_size"})
    shape, label = fields["shape"], str(fields["format"])
    if not isinstance(shape, list) or len(shape) not in (2, 3):
        raise ValueError(f"shape is {shape!r}, but must be a list of two or three sizes")
    one_of(PACKED_CODES, label.partition(" ")[0], "the code")
    sizes = [checked_size(size, "a size", 0) for size in shape]
    form = PackedFormat.from_label(sizes, label, checked_size(fields["group_size"], "group_size"))
    form.nbytes()
    return form
