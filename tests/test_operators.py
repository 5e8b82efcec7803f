"""torch.ops.wavefit, and the functions over it, run eagerly."""

import pytest
import torch
from operators import CASES, FP8, ONE_OF_EACH, F, ends_on, normal, with_gradients
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import wavefit as wf
from support import assert_same_bits, random_weight, relative_error

ops = torch.ops.wavefit


class Recorder(TorchDispatchMode):
    """Keeps each call of one of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "wavefit":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match_float64(device, name):
    case = CASES[name](device)
    y, *grads = with_gradients(case.call, case.inputs)
    exact, *exact_grads = with_gradients(case.reference, case.inputs, torch.float64)
    assert relative_error(y, exact) < case.limit
    for grad, expected, x in zip(grads, exact_grads, case.inputs, strict=True):
        assert (grad.shape, grad.dtype) == (x.shape, x.dtype)
        assert relative_error(grad, expected) < 8e-3
    assert_same_bits(case.call(*case.inputs), y)  # which skips the dispatcher


def conversions(device):
    x = normal(device, 3, 20, 200)
    F.dequantize_4bit(F.quantize_4bit(x))
    F.cast_transpose(x, 2.0, FP8)
    F.transpose(x.view(torch.uint8), bits=4)
    w8, scale = F.quantize_8bit(x, torch.int8, scaling="128x128")
    F.dequantize_8bit(F.preshuffle(w8), scale)
    F.unshuffle(F.preshuffle(x))


def test_every_operator_passes_opcheck(device):
    cases = [CASES[name](device) for name in ONE_OF_EACH]
    with Recorder() as recorder:
        conversions(device)
        for case in cases:
            case.call(*(x.requires_grad_() for x in case.inputs))
    with Recorder() as backward:
        with_gradients(cases[-2].call, cases[-2].inputs)
    # It has no gradient of its own.
    [(operator, args)] = [call for call in backward.calls if "moe_backward" in call[0].name()]
    recorder.calls.append((operator, tree_map_only(torch.Tensor, torch.detach, args)))
    assert {operator.name() for operator, _ in recorder.calls} == {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("wavefit::")
    }
    for operator, args in recorder.calls:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH if name != "transpose"])
def test_autocast_narrows_the_operands_and_widens_their_gradients(device, name):
    case = CASES[name](device)

    def under_autocast(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return case.call(*inputs)

    y, *grads = with_gradients(under_autocast, case.inputs, torch.float32)
    expected, *expected_grads = with_gradients(case.call, case.inputs)
    assert_same_bits(y, expected)
    assert_same_bits(under_autocast(*(x.float() for x in case.inputs)), expected)
    for grad, narrow in zip(grads, expected_grads, strict=True):
        assert grad.dtype == torch.float32
        assert_same_bits(grad.to(narrow.dtype), narrow)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_checkpointing_changes_no_bit(device, name, reentrant):
    case = CASES[name](device)
    runs = []
    for call in (case.call, lambda *x: checkpoint(case.call, *x, use_reentrant=reentrant)):
        leaves = [x.detach().requires_grad_() for x in case.inputs]
        call(*leaves).square().sum().backward()
        runs.append([x.grad for x in leaves])
    for plain, recomputed in zip(*runs, strict=True):
        assert_same_bits(recomputed, plain)


@pytest.mark.parametrize("name", ["gemm", "grouped-m", "4bit", "scaled-block", "grouped-block"])
def test_a_frozen_weight_keeps_no_input_for_the_backward_pass(name):
    case, saved = CASES[name]("cpu"), []
    a, *rest = case.inputs
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), id):
        case.call(a.requires_grad_(), *rest)
    assert saved
    assert a.data_ptr() not in saved


@pytest.mark.parametrize("name", ["grouped-m", "grouped-4bit", "grouped-block"])
def test_nan_past_the_last_offset_reaches_no_gradient(device, name):
    case = CASES[name](device)
    case.inputs[0][19:] = torch.nan
    leaves = [x.requires_grad_() for x in case.inputs]
    y = case.call(*leaves)
    grad = torch.ones_like(y)
    grad[19:] = torch.nan
    da, *per_group = torch.autograd.grad(y, leaves, grad)
    assert y.isfinite().all()
    assert da[:19].isfinite().all()
    assert not da[19:].any()
    for each in per_group:
        assert each.isfinite().all()
        assert not each[1].any()  # the empty group


@pytest.mark.parametrize("name", ["gemm-linear", "grouped-m", "4bit", "scaled-block"])
def test_no_tokens_give_zero_gradients(device, name):
    case = CASES[name](device)
    a, *rest = case.inputs
    offs = ends_on(device) * 0
    call = case.call if name != "grouped-m" else lambda a, b, bias: F.grouped_gemm(a, b, offs, bias)
    y, da, *others = with_gradients(call, [a[:0], *rest])
    assert y.numel() == da.numel() == 0
    assert not any(grad.any() for grad in others)


def test_a_gradient_has_gradients():
    a, b = normal("cpu", 8, 16), normal("cpu", 16, 4)

    def penalty(product):
        def call(a, b):
            return torch.autograd.grad(product(a, b).square().sum(), a, create_graph=True)[0]

        return call

    found = with_gradients(penalty(F.gemm), [a, b])
    expected = with_gradients(penalty(torch.matmul), [a, b], torch.float64)
    assert max(map(relative_error, found, expected)) < 1e-2


@pytest.mark.parametrize("name", CASES)
def test_a_strided_input_gives_what_its_copy_does(device, name):
    case = CASES[name](device)
    a, *rest = case.inputs
    view = a.repeat_interleave(2, -1)[..., ::2]
    found, expected = (with_gradients(case.call, [x, *rest]) for x in (view, a))
    assert max(map(relative_error, found, expected)) < 3e-3  # another kernel may add differently


def test_meta_tensors_give_shapes():
    q = F.quantize_4bit(torch.empty(3, 40, 96, device="meta"))
    a, offs = torch.empty(24, 96, dtype=torch.float16, device="meta"), ends_on("meta")
    y = F.grouped_gemm(a, q, offs)
    assert (y.shape, y.dtype, y.is_meta) == ((24, 40), torch.float16, True)
    with pytest.raises(ValueError, match=r"\[24, 96\] and \[3, 40, 96\] do not fit"):
        F.grouped_gemm(a, q, offs, transpose=False)


def test_a_gradient_that_does_not_exist_is_refused():
    a = normal("cpu", 4, 32)
    (a8, scale_a), (w8, scale_b) = wf.quantize_8bit(a, FP8), wf.quantize_8bit(a, FP8)
    for name, x in {"a": a8, "weight": w8, "scale_a": scale_a, "scale_b": scale_b}.items():
        x.requires_grad_()
        with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
            F.scaled_gemm(a8, w8, scale_a, scale_b).sum().backward()
        x.requires_grad_(False)


@pytest.mark.parametrize(
    ("index", "change", "error", "cause"),
    [
        (0, lambda x: x[:-1], ValueError, "packed"),
        (1, lambda x: x.float(), ValueError, "nested_absmax is given"),
        (1, lambda x: x.half(), TypeError, "absmax is float16"),
        (3, lambda x: None, ValueError, "nested_code is missing"),
        (3, lambda x: x.double(), TypeError, "nested_code is float64"),
        (6, lambda x: "int4", ValueError, "code is 'int4'"),
        (7, lambda x: 48, ValueError, "block_size is 48"),
    ],
)
def test_the_parts_of_a_4_bit_weight_are_checked(index, change, error, cause):
    weight = list(F.weight_arguments(random_weight((8, 64), "cpu")))
    weight[index] = change(weight[index])
    with pytest.raises(error, match=cause):
        ops.gemm_4bit(torch.ones(1, 64), *weight)


@pytest.mark.gpu
def test_a_weight_on_two_devices_is_refused():
    packed, absmax, *rest = F.weight_arguments(random_weight((8, 64), "cuda"))
    with pytest.raises(ValueError, match="absmax is on cpu"):
        ops.gemm_4bit(torch.ones(1, 64, device="cuda"), packed, absmax.cpu(), *rest)


def test_preshuffled_bytes_that_are_too_few_are_refused():
    data, shape, dtype = F.weight_arguments(wf.preshuffle(normal("cpu", 16, 32)))
    with pytest.raises(ValueError, match="1023"):
        ops.unshuffle(data[:-1], shape, dtype)
