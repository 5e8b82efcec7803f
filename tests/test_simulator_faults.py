import re

import numpy as np
import pytest

from probes import simulate_probe
from support import ROOT, TARGETS

# Each planted fault, the lane that is named, and the cause.
FAULTS = {
    "global_read": (127, "out of bounds: it reads 4 bytes"),
    "global_write": (9, "out of bounds: it writes 1 bytes"),
    "global_alignment": (70, "misaligned"),
    "shared_bounds": (127, "out of bounds: it writes 16 bytes at 2048 of 2048"),
    "shared_alignment": (3, "misaligned"),
    "unwritten": (41, "unwritten"),
    "read_after_write": (63, "race: it reads shared byte 124, which lane 31 wrote"),
    "write_after_read": (100, "race: it writes shared byte 400"),
    "early_read": (5, "missing wait: it reads shared byte 1024"),
    "skipped_barrier": (0, "divergence: 32 of the 128 lanes"),
    "split_barrier": (64, "divergence: it never reaches"),
    "early_start": (0, "missing wait"),
}


@pytest.mark.parametrize(
    ("target", "kernel"),
    # RDNA has no asynchronous copies.
    [
        (t, kernel)
        for t in TARGETS
        for kernel in FAULTS
        if not (kernel == "early_read" and t.startswith("gfx1"))
    ],
)
def test_a_planted_fault_is_caught_and_placed(target, kernel):
    def run(wrong):
        simulate_probe(
            target,
            kernel,
            np.zeros(128, np.int32),
            512,
            128,
            workgroups=3,
            shared=2048,
            argument=wrong,
        )

    run(wrong=False)
    source = (ROOT / "tests/native/faults.cu").read_text().splitlines()
    marked = next(i + 1 for i, text in enumerate(source) if text.endswith(f"// {kernel}"))
    lane, cause = FAULTS[kernel]
    expected = f"kernel {kernel}, workgroup (1, 0), lane {lane}, at faults.cu:{marked}: {cause}"
    with pytest.raises(RuntimeError, match=re.escape(expected)):
        run(wrong=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("groups", "idle_lanes"), [(4, 128), (8, 0)])
def test_four_groups_for_256_threads_leave_half_the_lanes_idle(target, groups, idle_lanes):
    x = np.random.default_rng(0).integers(0, 256, (128, 128), np.uint8)
    out, totals = simulate_probe(
        target, f"transpose_{groups}_groups", x, x.size, 256, shared=x.size
    )
    assert np.array_equal(out.reshape(128, 128), x.T)  # so no check of the result could see it
    assert totals["idle_lanes"] == idle_lanes


@pytest.mark.parametrize(("target", "width"), [("gfx942", 4), ("gfx950", 4), ("gfx950", 16)])
def test_direct_to_lds_copies_land_by_lane(target, width):
    data = np.arange(3 * 16 * width, dtype=np.uint32).reshape(3, 64, -1)
    out, _ = simulate_probe(target, f"copy_{width}", data, 256, 64, shared=data.nbytes)
    assert np.array_equal(out.view(np.uint32), data[..., 0].sum(0))


@pytest.mark.parametrize(
    ("target", "kernel"),
    [("gfx942", "copy_16"), ("gfx1201", "copy_4"), ("gfx942", "kMfma_v_mfma_f32_16x16x32_f16")],
)
def test_an_instruction_that_the_target_lacks_is_refused(target, kernel):
    with pytest.raises(RuntimeError, match="unsupported"):
        simulate_probe(target, kernel, np.zeros(4096, np.uint8), 4096, 64, shared=4096)
