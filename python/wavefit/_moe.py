"""A whole expert layer, forward and backward."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from wavefit import _abi
from wavefit._arrays import Array, dtype_name
from wavefit._checks import check_elements, one_of
from wavefit._frameworks import framework_of
from wavefit._operands import Call, delivered, run_with_workspace, target_for
from wavefit._preshuffled import PreshuffledWeight
from wavefit._scaled import describe_weight
from wavefit._tracing import traceable
from wavefit._weight4bit import Weight4bit


class Experts(NamedTuple):
    weight: Array | Weight4bit | PreshuffledWeight
    scale: Array | None = None
    bias: Array | None = None
    gate: Array | None = None


class Options(NamedTuple):
    """As `moe` takes them, but with 0 for the usual `alpha` and `limit`."""

    activation: str = "swiglu"
    interleaved: bool = False
    alpha: float = 0.0
    limit: float = 0.0
    batch_invariant: bool = False


@traceable
def moe(
    x: Array,
    indices: Array,
    weights: Array,
    up: Array | Weight4bit | PreshuffledWeight,
    down: Array | Weight4bit | PreshuffledWeight,
    *,
    activation: str = "swiglu",
    up_scale: Array | None = None,
    down_scale: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    gate: Array | None = None,
    out: Array | None = None,
    interleaved: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    batch_invariant: bool = False,
    workspace: Array | None = None,
) -> Array:
    """For each token of `x`, the sum of its experts' outputs times their `weights`.

    `x` is [T, H], and `indices` (int32 or int64) and `weights` are [T, top]. An index outside
    [0, E) adds nothing. `up` is [E, 2I, H] with the gate's rows first, or gate and up in turn if
    `interleaved`, and `down` is [E, H, I]. An 8-bit weight needs its scale, and a bias is [E, N].
    With a plain `gate` of [E, I, H], `up` has only the other rows.

    `activation` is "swiglu", "geglu", "geglu_tanh", "relu2" (with an `up` of [E, I, H]) or
    "clamped_swiglu", which is gpt-oss's, and whose `alpha` and `limit` are 1.702 and 7 by default.
    """
    options = options_of(activation, interleaved, alpha, limit, batch_invariant)
    both = Experts(up, up_scale, up_bias, gate), Experts(down, down_scale, down_bias)
    return Layer(x, indices, weights, *both, options).forward(out=out, workspace=workspace)


def options_of(
    activation: str, interleaved: bool, alpha: float | None, limit: float | None, invariant: bool
) -> Options:
    one_of(_abi.EXPERT_ACTIVATIONS, activation, "activation")
    for name, value in (("alpha", alpha), ("limit", limit)):
        if value is not None and not value > 1e-30:
            raise ValueError(f"{name} is {value}, but must be None or positive")
    numbers = (float(x or 0) if (x or 0) < 1e38 else math.inf for x in (alpha, limit))
    return Options(activation, bool(interleaved), next(numbers), next(numbers), bool(invariant))


class Layer:
    """One call's operands, described."""

    def __init__(
        self, x: Array, indices: Array, weights: Array, up: Experts, down: Experts, options: Options
    ) -> None:
        self._call = call = Call(framework_of(x, "x"))
        self._inputs = {"x": x, "indices": indices, "weights": weights}
        self._options = _abi.EXPERT_ACTIVATIONS[options.activation], *options[1:]
        self._pointed_to: list[object] = [up, down]
        check_elements(x.shape, "x", 35)
        call.framework.require(indices, "indices")
        index_type = dtype_name(indices.dtype)
        if index_type not in _abi.INDEX_DTYPES:
            raise TypeError(f"indices is {index_type}, but must be int32 or int64")
        self._operands = (
            call.read_dense(x, "x"),
            call.read_dense(indices, "indices", _abi.INDEX_DTYPES[index_type]),
            call.read_dense(weights, "weights"),
            self._experts(up, "up"),
            self._experts(down, "down"),
        )

    def forward(
        self, saved: Array | None = None, out: Array | None = None, workspace: Array | None = None
    ) -> Array:
        """`saved` gets what `backward` needs."""
        framework, x = self._call.framework, self._inputs["x"]
        if out is None:
            target = framework.empty_like(x, x.shape)
        else:
            target = target_for(out, framework, **self._inputs)
        rest = self._call.read_optional(saved, "saved"), framework.describe(target, "out")
        self._run("moe", rest, workspace)
        return delivered(target, out, framework)

    def backward(self, saved: Array, grad: Array, results: Sequence[Array | None]) -> None:
        """Fills the fields of `wavefit_moe_gradients`, in their order."""
        call = self._call
        floats = [call.read_optional(each, "a gradient") for each in results[:-1]]
        wanted = self._pointers([*floats, call.read_offsets(results[-1])])
        rest = call.read_dense(saved, "saved"), call.read_dense(grad, "grad_out"), wanted
        self._run("moe_backward", rest, None)

    def _run(self, name: str, rest: Sequence[bytes | None], workspace: Array | None) -> None:
        framework = self._call.framework
        placement = framework.placement(self._inputs["x"], "x")
        operands = *self._operands, *rest
        kind = operands[1][_abi.ADDRESS_BYTES :], name.encode()  # type: ignore[index]
        run_with_workspace(
            name, operands, framework, placement, self._options, workspace, kind, _abi.moe_options
        )

    def _experts(self, experts: Experts, name: str) -> bytes:
        call, weight = self._call, experts.weight
        forms: tuple[bytes | None, bytes | None]
        if isinstance(weight, Weight4bit):
            call.framework.require(weight.packed, f"the data of {name}")
            forms = weight._describe(), None
        else:
            forms = None, describe_weight(call, weight, name)
        scale = call.read_optional(experts.scale, f"{name}_scale")
        bias = call.read_optional(experts.bias, f"{name}_bias")
        return self._pointers([*forms, scale, bias, call.read_optional(experts.gate, "gate")])

    def _pointers(self, packed: Sequence[bytes | None]) -> bytes:
        self._pointed_to.append(packed)
        return _abi.pointers(packed)
