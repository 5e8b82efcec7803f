"""Checks on the code that is compiled for AMD's GPUs."""

import re
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

import wavefit as wf
from disassembly import has_run, kernels, weigh
from probes import simulate_probe
from support import (
    AMD_TARGETS,
    DTYPES,
    HIP_BUILDS,
    NATIVE,
    guarded_copy,
    if_built,
    needs_hip_build,
    with_packed_offset,
)
from wavefit._disassembly import code_object, resources
from wavefit._tuning import Trial

pytestmark = needs_hip_build
GENERIC = {"gfx11-generic": "gfx1100", "gfx12-generic": "gfx1201"}
BUILT = [if_built(target) for target in (*AMD_TARGETS, *GENERIC)]
WIDTHS = [
    (torch.uint8, 4),
    (torch.uint8, 8),
    (torch.int16, 16),
    (torch.int32, 32),
    (torch.int64, 64),
]


def code_objects(target):
    paths = sorted(NATIVE.glob(f"hip/*.{target}.hsaco"))
    assert paths
    return paths


def compiled(target):
    return {
        name: listing for path in code_objects(target) for name, listing in kernels(path).items()
    }


@pytest.mark.parametrize("target", [if_built(target) for target in AMD_TARGETS])
def test_the_library_gives_back_the_code_that_was_compiled(target):
    for path in code_objects(target):
        assert code_object(min(resources(path)), target) == path.read_bytes()
    with pytest.raises(RuntimeError, match="this build has no such for"):
        code_object("such", target)


@pytest.mark.parametrize("target", BUILT)
def test_no_kernel_spills_or_has_static_shared_memory(target):
    for path in code_objects(target):
        assert resources(path).keys() == kernels(path).keys()
        for name, used in resources(path).items():
            wasted = (
                "vgpr_spill_count",
                "sgpr_spill_count",
                "private_segment_fixed_size",
                "group_segment_fixed_size",
            )
            assert [used[key] for key in wasted] == [0] * 4, name
            assert used["wavefront_size"] == (64 if target.startswith("gfx9") else 32)


@pytest.mark.parametrize("target", BUILT)
def test_the_intended_instructions_are_there(target):
    rdna = target.startswith("gfx1")
    wide = "b128" if rdna else "dwordx4"
    wanted = {
        r"gemm4_.*simt.*bf16": "dot2.*bf16" if rdna else "v_.*fma",
        r"gemm4_.*simt.*fp16": "dot2.*f16" if rdna else "v_.*fma",
        r"gemm4_|dequantize4|gemm_.*4bit": "v_dot4_u32_u8",
        r"gemm_(large_|wide|square|narrow|(int4|.*fp4|codebook)_wave_m16)": "v_wmma"
        if rdna
        else "v_mfma",
        r"transpose_packed.*_b(4|8|16)$|cast_transpose.*(16|32)": "v_perm_b32",
        r"(cast_)?transpose.*\d|quantize[48]_(b|f)|gemm4_simt": f"global_load_{wide}",
        r"attention_(h|reduce)|(rms_norm|swiglu)_(b|f)|gemm4_merged": f"global_load_{wide}",
        r"(rms_norm|swiglu)_(b|f)": f"global_store_{wide}",
        r"transpose_packed|cast_transpose.*\d|dequantize4|quantize8": f"global_store_{wide}",
    }
    for name, listing in compiled(target).items():
        text = " ".join({instruction.mnemonic for instruction in listing})
        assert not re.search("flat_|scratch_", text), name
        for pattern, instruction in wanted.items():
            assert not re.match(pattern, name) or any(
                re.search(instruction, word) for word in text.split()
            ), (name, instruction)


def packed(function, *arguments, **options):
    """Makes a transpose take the packed kernel."""
    return Trial("", "columns_first=0").run(partial(function, *arguments, **options))


def even_runs():
    """Calls in which all waves do the same. With a call come the sizes, in tiles, of four tensors
    and the signs under which their totals leave one interior tile."""
    corners = [((4, 4), 1), ((4, 3), -1), ((3, 4), -1), ((3, 3), 1)]

    def tiled(function, op, dtype, bits, offset):
        options = {"bits": bits} if op == "transpose" else {}
        tile = packed(wf.plan, op, (4096, 4096), dtype, arch="gfx942", **options).parameters
        columns = tile["tile_columns"] // (2 if bits == 4 else 1)
        return [
            (
                sign,
                guarded_copy(
                    torch.ones(down * tile["tile_rows"], across * columns, dtype=dtype),
                    offset=offset,
                ),
                function,
            )
            for (down, across), sign in corners
        ]

    for offset in (0, 1):
        for dtype, bits in WIDTHS:
            yield tiled(partial(packed, wf.transpose, bits=bits), "transpose", dtype, bits, offset)
        for dtype in DTYPES:
            yield tiled(
                lambda x: wf.cast_transpose(x, 1, "fp8"), "cast_transpose", dtype, None, offset
            )
    for dtype in DTYPES:
        # The matrix units take no blocks of 32.
        q = wf.quantize_4bit(torch.ones(32, 2048, dtype=dtype), nested=False, block_size=32)
        for m in (1, 4):
            yield [(1, torch.ones(m, 2048, dtype=dtype), lambda a, q=q: wf.gemm_4bit(a, q))]
        shifted = with_packed_offset(q, 4)  # or the GEMM's main loop would take it
        tokens = torch.ones(2 if dtype == torch.float32 else 8, 32, dtype=dtype)
        yield [(1, tokens, lambda a, q=shifted: wf.gemm_4bit(a, q, transpose=False))]
        yield [(1, q, wf.dequantize_4bit)]
        yield [(1, torch.ones(4096, dtype=dtype), lambda w: wf.quantize_4bit(w, nested=False))]
        yield [(1, torch.ones(2, 8192, dtype=dtype), lambda a: wf.quantize_8bit(a, "fp8"))]
        yield static_quantization(dtype)
        yield from decoder_runs(dtype, q)


def static_quantization(dtype):
    """It runs only before a GEMM, so that GEMM is taken away."""
    a, scale = torch.ones(2, 8192, dtype=dtype), torch.ones(1)
    w = torch.ones(16, 8192, dtype=torch.int8)

    def multiply(a):
        return wf.torch.functional.scaled_gemm(a, w, scale, scale, out_dtype=torch.bfloat16)

    return [(-1, a.to(torch.int8), multiply), (1, a, multiply)]


def decoder_runs(dtype, q):
    for m in (1, 4):
        tokens = torch.ones(m, 2048, dtype=dtype)
        for activation in (None, "swiglu"):
            yield [(1, tokens, partial(wf.merged_gemm_4bit, weights=[q, q], activation=activation))]
    for offset in (0, 1):
        x = guarded_copy(torch.ones(1, 24576, dtype=dtype), offset=offset)  # fills a workgroup
        for quantize in (None, "int8"):
            yield [(1, x, partial(wf.rms_norm, weight=x[0], quantize=quantize))]
            yield [(1, x, partial(wf.swiglu, up=x, quantize=quantize))]


def counts_for_one_wave(target, terms):
    totals, workgroups = Counter(), 0
    for sign, operand, function in terms:
        with wf.simulate(target) as report:
            function(operand)
        workgroups += sign * report.workgroups
        for mnemonic, count in report.instructions.items():
            totals.update({name: sign * count * weight for name, weight in weigh(mnemonic).items()})
    kernel = [name for name in report.kernels if not name.startswith("gemm_")][-1]
    threads = next(
        resources(path)[kernel] for path in code_objects(target) if kernel in kernels(path)
    )["max_flat_workgroup_size"]
    waves = workgroups * threads // (64 if target.startswith("gfx9") else 32)
    assert all(total % waves == 0 for total in totals.values()), kernel
    return kernel, {name: total // waves for name, total in totals.items()}


@pytest.mark.parametrize("target", BUILT[: len(AMD_TARGETS)])
def test_the_simulators_counts_are_a_run_of_the_compiled_code(target):
    builds = [
        target,
        *(
            name
            for name, simulated in GENERIC.items()
            if simulated == target and name in HIP_BUILDS
        ),
    ]
    checked, disagreeing = set(), []
    for terms in even_runs():
        kernel, counts = counts_for_one_wave(target, terms)
        checked.add(kernel)
        disagreeing += [
            (build, kernel, counts)
            for build in builds
            if not has_run(compiled(build)[kernel], counts)
        ]
    assert disagreeing == []
    # These have no main loop to speak of, and test_portable_code.py has the GEMM's.
    exempt = r"cast_transpose_clear|quantize4_nest_scales|read_memory|convert_to_fnuz|gemm_.*"
    # Attention's waves take different parts of the new token, so the totals are no one wave's. Its
    # reduction never runs without them.
    exempt += "|attention_.*"
    # These stride over a weight, so their waves' shares differ.
    exempt += "|pack_(codes|scales)|unpack|dequantize_packed"
    # What their waves do depends on the routing.
    exempt += "|moe_.*"
    # Only their first waves fill the tables of runs or rows.
    exempt += "|transpose_gather_.*|transpose_packed.*_spanning_.*"
    assert {name for name in compiled(target) if not re.fullmatch(exempt, name)} == checked


def test_that_check_can_fail():
    listing = compiled("gfx1201")["gemm4_simt_m1_n1_bf16"]
    q, a = wf.quantize_4bit(torch.ones(4, 2048), nested=False), torch.ones(1, 2048).bfloat16()
    _, counts = counts_for_one_wave("gfx1201", [(1, a, lambda a: wf.gemm_4bit(a, q))])
    assert has_run(listing, counts)
    assert not any(has_run(listing, counts | {name: count + 1}) for name, count in counts.items())


@pytest.mark.parametrize("target", BUILT[: len(AMD_TARGETS)])
def test_matrix_instructions_copies_and_waits_agree_with_the_simulator(target):
    probes = kernels(NATIVE / f"tests/native/amd_instructions.{target}.hsaco")
    assert len(probes) >= 3
    for name, listing in probes.items():
        threads = 64 if target.startswith("gfx9") else 32
        _, totals = simulate_probe(
            target, name, np.zeros(4096, np.uint8), 4096, threads, shared=4096
        )
        simulated = {
            key: count for key, count in totals.items() if re.search("mfma|wmma|_lds_|vmcnt", key)
        }
        found = Counter(i.mnemonic for i in listing if re.search("mfma|wmma|_lds_", i.mnemonic))
        if name.startswith("copy"):
            found.update(
                {f"s_waitcnt {i.operands}" for i in listing if i.operands.startswith("vmcnt")}
            )
        assert found == simulated, name
