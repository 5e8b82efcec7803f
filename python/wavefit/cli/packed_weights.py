"""Random packed weights for `wavefit bench`, `simulate` and `tune`, and their exact values."""

import numpy as np

from wavefit._arrays import Array, Framework
from wavefit._frameworks import framework_of
from wavefit._packed_format import E2M1, FP4_GROUPS, PackedFormat, Parts
from wavefit._plain_weight import PlainWeight
from wavefit.cli.references import cast, exact, repeated

# The ranges of bytes that make scales near 1/4: for E8M0, and for E4M3.
_FP4_SCALE_BYTES = {"mxfp4": (124, 127), "nvfp4": (0x20, 0x30)}


def random_plain(
    form: PackedFormat, random_bytes: Array, framework: Framework, device: str
) -> PlainWeight:
    """With a code for each of the bytes. Its values are about 1."""
    generator = np.random.default_rng(form.shape)
    codes = framework.relabel(random_bytes, "uint8").reshape(form.shape)
    arrays = {"codes": codes & (2**form.bits - 1)}
    for name, (shape, dtype) in form.arrays(nibbles=False).items():
        if name == "codes":
            continue
        if name == "zeros":
            values = generator.integers(0, 2**form.bits, shape, np.uint8)
        elif name == "scales" and form.code in FP4_GROUPS:
            values = generator.integers(*_FP4_SCALE_BYTES[form.code], shape, np.uint8)
        else:
            size = 1 if name == "global_scale" else 2 / form.middle
            values = (generator.random(shape, np.float32) + 0.5) * np.float32(size)
        array = framework.from_values(values, str(values.dtype), device)  # type: ignore[arg-type]
        if values.itemsize == 1:
            arrays[name] = framework.relabel(array, dtype).reshape(shape)
        else:
            arrays[name] = framework.empty(shape, dtype, device)
            arrays[name][...] = array
    return PlainWeight(form, Parts(**arrays), nibbles=False)


def plain_rows(plain: PlainWeight, rows: slice) -> Array:
    """In float64, after the rounding to float32 that the format has. Leading axes count as one."""
    form, parts = plain.form, plain.parts

    def taken(x: Array) -> Array:
        return x.reshape(-1, x.shape[-1])[rows]

    def spread(x: Array) -> Array:
        return repeated(exact(taken(x)), min(form.block_size, form.shape[-1]), form.shape[-1])

    codes, scales = taken(parts.codes), spread(parts.scales)
    if form.code not in FP4_GROUPS:
        values = exact(codes) - (spread(parts.zeros) if form.has_zeros else form.middle)
    else:
        table = framework_of(codes, "codes").from_values(
            E2M1, "float64", getattr(codes, "device", None)
        )
        values = table[cast(codes, "int32")]
    if form.code == "mxfp4":
        scales = 2 ** (scales - 127)
    elif parts.global_scale is not None:
        scales = scales * exact(taken(parts.global_scale[..., None]))
    return exact(cast(values * scales, "float32"))
