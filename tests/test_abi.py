"""The binding's structs against wavefit.h, as a C compiler lays it out."""

import ctypes
import re
import shutil

import pytest

from support import ROOT, run
from wavefit import _abi

HEADER = re.sub(r"/\*.*?\*/", "", (ROOT / "include/wavefit/wavefit.h").read_text(), flags=re.S)
FIELDS = {
    name: re.findall(r"(\w+)(?:\[\w+\])?;", body)
    for name, body in re.findall(r"typedef struct wavefit_(\w+) \{(.*?)\}", HEADER, re.S)
}
STRUCTURES = {
    re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(): kind
    for name, kind in vars(_abi).items()
    if isinstance(kind, type) and issubclass(kind, ctypes.Structure)
}

# Each field gets a value of its own, so that two cannot change places unseen.
SIZES = {"rank": 3, "sizes[0]": 31, "sizes[1]": 32, "sizes[2]": 33}
DEVICE = {"device.type": 21, "device.index": 22}
TENSOR = {"data": 11, "dtype": 12, **DEVICE, **SIZES, **{f"strides[{i}]": 41 + i for i in range(3)}}
PACKED_TENSOR = _abi.tensor(11, 12, (21, 22), (31, 32, 33), (41, 42, 43))
BUFFERS = ("packed", "absmax", "nested_absmax", "nested_code", "nested_offset")
PROBLEM_DETAILS = (
    *("block_size", "nested", "untransposed", "batch_invariant", "extra_workgroup", "scaling"),
    *("bits", "code", "perm", "layout", "batches", "ragged", "four_bit", "always_check"),
    *("preshuffled", "fast_accum", "accumulate", "zeros"),
)
PREFETCH = ("prefetch.data", "prefetch.bytes")
ATTENTION_FIELDS = (*PREFETCH, "starts", "cos", "sin", "q_norm", "k_norm", "eps", "scale", "window")
GEMM_FLAGS = ("accumulate", "batch_invariant", "always_check")


def numbered(names):
    return {name: 51 + index for index, name in enumerate(names)}


def workspace_options(*flags):
    values = {"stream": 11, "workspace.data": 12, "workspace.bytes": 13, **numbered(flags)}
    return _abi.workspace_options(11, (12, 13), list(numbered(flags).values())), values


STREAM_OPTIONS = _abi.stream_options(11), {"stream": 11}


def pointers(*names):
    return _abi.pointers(POINTED_TO[: len(names)]), dict(
        zip(names, map(_abi.address_of, POINTED_TO), strict=False)
    )


POINTED_TO = [bytes([i]) * 8 for i in range(10)]
MOE_FIELDS = ["activation", "interleaved", "alpha", "limit", "batch_invariant"]
PACKED = {
    "tensor": (PACKED_TENSOR, TENSOR),
    "weight_4bit": (
        _abi.weight_4bit(
            "fp4", 64, (21, 22), (31, 32, 33), [(i, i + 1) for i in range(51, 61, 2)], (71, 72, 73)
        ),
        {"code": "WAVEFIT_FP4", "block_size": 64, "nested": 1, **DEVICE, **SIZES}
        | numbered(f"{name}.{part}" for name in BUFFERS for part in ("data", "bytes"))
        | {"scale_dtype": 71, "has_zeros": 72, "has_order": 73},
    ),
    "plain_weight": (
        _abi.plain_weight(range(51, 56), True),
        numbered(["codes", "scales", "zeros", "global_scales", "order"]) | {"nibbles": 1},
    ),
    "scaled_weight": (
        _abi.scaled_weight(PACKED_TENSOR, 51, 52),
        {f"tensor.{name}": value for name, value in TENSOR.items()} | numbered(["bytes", "layout"]),
    ),
    "problem": (
        _abi.problem(11, 12, (31, 32, 33), *numbered(PROBLEM_DETAILS).values()),
        {"op": 11, "dtype": 12, **SIZES, **numbered(PROBLEM_DETAILS)},
    ),
    "transpose_options": (
        _abi.transpose_options(11, 4, True),
        {"stream": 11, "bits": 4, "low_nibble_first": 1},
    ),
    "dequantize_4bit_options": STREAM_OPTIONS,
    "pack_options": STREAM_OPTIONS,
    "convert_options": STREAM_OPTIONS,
    "cast_transpose_options": STREAM_OPTIONS,
    "quantize_4bit_options": workspace_options(),
    "quantize_8bit_options": workspace_options(),
    "gemm_4bit_options": workspace_options(
        "untransposed", "batch_invariant", "extra_workgroup", "accumulate"
    ),
    "merged_gemm_options": workspace_options("activation"),
    "moe_options": (
        _abi.moe_options(11, (12, 13), list(numbered(MOE_FIELDS).values())),
        workspace_options()[1] | numbered(MOE_FIELDS),
    ),
    "experts": pointers("quantized", "values", "scale", "bias", "gate"),
    "moe_gradients": pointers(
        "x",
        "weights",
        "up",
        "up_bias",
        "down",
        "down_bias",
        "gate",
        "down_outputs",
        "down_inputs",
        "offsets",
    ),
    "row_options": (_abi.workspace_options(11, (51, 52)), {"stream": 11} | numbered(PREFETCH)),
    "attention_options": (
        _abi.attention_options(11, (12, 13), list(numbered(ATTENTION_FIELDS).values())),
        workspace_options()[1] | numbered(ATTENTION_FIELDS),
    ),
    "gemm_options": workspace_options(*GEMM_FLAGS),
    "grouped_gemm_options": workspace_options(*GEMM_FLAGS, "untransposed"),
    "scaled_gemm_options": workspace_options(*GEMM_FLAGS, "fast_accum"),
}


def layout_printer(name):
    yield f'wavefit_{name} s; printf("%zu", sizeof s);'
    for field in FIELDS[name]:
        yield f'printf(" %zu %zu", offsetof(wavefit_{name}, {field}), sizeof s.{field});'


def bytes_printer(name):
    yield f"wavefit_{name} s; memset(&s, 0, sizeof s);"
    if "struct_size" in FIELDS[name]:
        yield "s.struct_size = sizeof s;"
    for field, value in PACKED[name][1].items():
        yield f"s.{field} = (__typeof__(s.{field}))(size_t){value};"
    yield 'for (size_t i = 0; i < sizeof s; ++i) printf("%02x", ((unsigned char*)&s)[i]);'


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    """What the C program prints for each struct."""
    if shutil.which("cc") is None:
        pytest.skip("there is no C compiler")
    printers = dict.fromkeys(STRUCTURES, layout_printer) | dict.fromkeys(PACKED, bytes_printer)
    blocks = ["{" + "\n".join(printer(name)) + 'puts("");}' for name, printer in printers.items()]
    includes = [f"#include <{name}.h>" for name in ("stdio", "string", "wavefit/wavefit")]
    source = tmp_path_factory.mktemp("abi") / "layout.c"
    source.write_text("\n".join([*includes, "int main(void) {", *blocks, "}\n"]))
    run("cc", f"-I{ROOT / 'include'}", source, "-o", source.with_suffix(""))
    return dict(zip(printers, run(source.with_suffix("")).stdout.splitlines(), strict=True))


def test_every_struct_of_the_header_is_checked():
    assert FIELDS.keys() == STRUCTURES.keys() | PACKED.keys()


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_ctypes_struct_has_the_headers_size_and_offsets(in_c, name):
    kind = STRUCTURES[name]
    assert [field for field, _ in kind._fields_] == FIELDS[name]
    fields = [getattr(kind, field) for field in FIELDS[name]]
    places = [number for field in fields for number in (field.offset, field.size)]
    assert [ctypes.sizeof(kind), *places] == list(map(int, in_c[name].split()))


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_struct_has_the_bytes_that_c_gives_it(in_c, name):
    packed, values = PACKED[name]
    assigned = {re.match(r"\w+", field)[0] for field in values}
    assert assigned == set(FIELDS[name]) - {"struct_size", "reserved"}
    assert packed.hex() == in_c[name]
