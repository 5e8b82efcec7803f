import ctypes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wavefit as wf
from support import (
    BLOCK_SIZES,
    DTYPES,
    THRESHOLDS,
    VALUES,
    Guarded,
    as_bytes,
    assert_same_bits,
    decode,
    encode,
    guarded_copy,
    relative_error,
    state_key,
    state_of,
)
from wavefit import _abi
from wavefit._library import check, lib
from wavefit._torch_arrays import TORCH

CODES = ["nf4", "fp4"]


def assert_nested_scales(q, exact):
    tensors = {name: tensor.cpu() for name, tensor in q.state_dict("w").items()}
    offset = state_of(tensors, q.code)["nested_offset"]
    assert offset == (exact.double().mean().float().item() if len(exact) else 0)
    groups = torch.nn.functional.pad(exact - offset, (0, -len(exact) % 256)).view(-1, 256)
    assert_same_bits(tensors["w.nested_absmax"], groups.abs().amax(1))
    scaled = (groups / tensors["w.nested_absmax"][:, None]).nan_to_num().reshape(-1)[: len(exact)]
    distances = (scaled[:, None] - tensors["w.nested_quant_map"]).abs()
    chosen = distances.gather(1, tensors["w.absmax"].long()[:, None])[:, 0]
    assert (chosen <= distances.amin(1) + 3e-7).all()


def assert_quantized(q, w):
    packed, exact = encode(w, q.code, q.block_size)
    assert_same_bits(q.packed, packed[:, None])
    if q.nested:
        assert_nested_scales(q, exact)
    else:
        assert_same_bits(q.state_dict("w")["w.absmax"], exact)


@given(
    shape=st.lists(st.integers(0, 70), max_size=3)
    | st.tuples(st.integers(1, 9), st.integers(1, 9000)),
    dtype=st.sampled_from(DTYPES),
    code=st.sampled_from(CODES),
    block_size=st.sampled_from(BLOCK_SIZES),
    nested=st.booleans(),
    offsets=st.tuples(*[st.sampled_from([0, 0, 1, 3, 4])] * 3),
)
def test_any_tensor_round_trips_within_its_buffers(
    device, shape, dtype, code, block_size, nested, offsets
):
    w = guarded_copy(torch.randn(shape, device=device).to(dtype), offset=offsets[0])
    expected = wf.quantize_4bit(w, code=code, block_size=block_size, nested=nested)
    assert_quantized(expected, w)

    # Again through C, into poisoned and unaligned memory.
    buffers = {
        name: Guarded(array.shape, array.dtype, device, offset=offsets[1])
        for name, array in expected._arrays.items()
    }
    q = wf.Weight4bit(expected._format, {name: buffer.view for name, buffer in buffers.items()})
    needed = ctypes.c_size_t()
    check(lib.wavefit_quantize_4bit_workspace(TORCH.describe(w, "w"), q._describe(), None, needed))
    workspace = Guarded((needed.value,), torch.uint8, device, offset=1)
    options = _abi.workspace_options(0, (workspace.view.data_ptr(), needed.value))
    check(lib.wavefit_quantize_4bit(TORCH.describe(w, "w"), q._describe(), options))
    out = Guarded(shape, dtype, device, offset=offsets[2])
    check(lib.wavefit_dequantize_4bit(q._describe(), TORCH.describe(out.view, "out"), None))

    for name, buffer in buffers.items():
        assert_same_bits(buffer.view, expected._arrays[name])
    assert_same_bits(out.view, decode(expected).to(dtype))
    for memory in (*buffers.values(), workspace, out):
        memory.assert_guards_intact()


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_every_block_size_matches_the_reference(device, code, block_size):
    w = torch.randn((4096, 4096) if device == "cuda" else (512, 1024), device=device)
    q = wf.quantize_4bit(w, code=code, block_size=block_size, nested=False)
    assert_quantized(q, w)
    assert relative_error(wf.dequantize_4bit(q), w) < {"nf4": 0.125, "fp4": 0.2}[code]


def test_nested_scales_of_a_weight_with_many_groups(device):
    w = torch.randn(2049, 3001, device=device).bfloat16()
    assert_quantized(wf.quantize_4bit(w, block_size=32), w)


@pytest.mark.parametrize("code", CODES)
def test_values_beside_each_threshold_round_the_right_way(device, code):
    edges = torch.cat([THRESHOLDS[code], -THRESHOLDS[code], torch.linspace(-1, 1, 61)])
    near = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)]).clamp(-1, 1)
    w = torch.cat([torch.ones(1), near]).to(device)
    assert_quantized(wf.quantize_4bit(w, code=code, block_size=4096, nested=False), w)


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_rounds_once_at_every_magnitude(device, code, dtype):
    scales = torch.logspace(-44, 38, 2000)
    state = f'{{"quant_type": "{code}", "blocksize": 32, "dtype": "float32", "shape": [2000, 32]}}'
    tensors = {
        "w": torch.arange(0x01, 0x100, 0x22, dtype=torch.uint8).repeat(4000).to(device),
        "w.absmax": scales,
        "w.quant_map": VALUES[code],
        state_key(code): as_bytes(state),
    }
    found = wf.dequantize_4bit(wf.Weight4bit.from_state_dict(tensors, "w"), dtype=dtype)
    assert_same_bits(found, (scales[:, None] * VALUES[code].repeat(2)).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_exactly(device, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[~values.isnan()].to(device)
    q = wf.quantize_4bit(values[:, None].expand(-1, 32), block_size=32, nested=False)
    assert_same_bits(q.state_dict("w")["w.absmax"], values.float().abs())


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("nested", [False, True])
def test_zero_blocks_stay_zero(device, code, nested):
    w = torch.randn(4, 64, device=device)
    w[1] = 0
    options = {"code": code, "nested": nested}
    assert not wf.dequantize_4bit(wf.quantize_4bit(w, **options))[1].any()
    assert not wf.dequantize_4bit(wf.quantize_4bit(w * 0, **options)).any()


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_spoils_only_its_plain_block(device, poison):
    w = torch.randn(3, 64, device=device)
    w[1, 5] = poison
    finite = wf.dequantize_4bit(wf.quantize_4bit(w, nested=False)).isfinite()
    assert finite.all(1).tolist() == finite.any(1).tolist() == [True, False, True]


def test_a_strided_view_equals_its_contiguous_copy(device):
    for view in (
        torch.randn(3, 4, 6, device=device)[:, ::2],
        torch.randn(70, 90, device=device).t(),
    ):
        assert_quantized(wf.quantize_4bit(view), view.contiguous())


@pytest.mark.gpu
@pytest.mark.parametrize("code", CODES)
def test_the_gpu_and_the_cpu_write_the_same_bytes(code):
    w = torch.randn(1001, 777).half()
    on_cpu, on_gpu = (wf.quantize_4bit(x, code=code).state_dict("w") for x in (w, w.cuda()))
    for name, tensor in on_cpu.items():
        assert_same_bits(on_gpu[name], tensor)
