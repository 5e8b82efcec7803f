"""What the vLLM plugin does that needs no vLLM. tests/engine runs the engine itself."""

import contextlib
import re
from functools import partial

import pytest
import torch
from foreign_checkpoints import (
    ROUNDING_INPUTS,
    VARIANTS,
    WEIGHT_ONLY,
    Variant,
    by_name,
    gptq,
    gptq_config,
)
from packed_weights import random_plain
from tiny_models import saved, tiny_model
from torch.nn.functional import silu

import wavefit as wf
from support import decode, random_weight
from wavefit.formats.base import Weight
from wavefit.integrations.transformers.files import Source
from wavefit.integrations.vllm.assembly import expert_layer, linear_layer
from wavefit.integrations.vllm.checkpoint import CutError, Reader
from wavefit.integrations.vllm.layers import ExpertLayer, JoinedLinear
from wavefit.integrations.vllm.options import Options
from wavefit.integrations.vllm.recorder import Recorder, Region

ROWS, K = (128, 32, 48), 256
GEMMS = {"gemm_4bit", "merged_gemm_4bit", "scaled_gemm"}
LAYER = "model.layers.0"
NAMES = ("gate_proj", "up_proj", "down_proj")


def error(found, expected):
    return ((found.cpu().double() - expected).norm() / expected.norm()).item()


def integers(shape, order=None, code="int4"):
    plain = random_plain(shape, code=code, group=64, zeros=True, scale=torch.float16, exponent=-4)
    plain.order = order
    pack = wf.pack_8bit if code == "int8" else partial(wf.pack_4bit, code=code)
    q = pack(plain.codes, plain.scales, zeros=plain.zeros, order=order)
    return Weight(q), plain.values()


def shuffled(shape, seed=None):
    generator = torch.Generator().manual_seed(shape[0] if seed is None else seed)
    return integers(shape, torch.randperm(shape[1], generator=generator).int())


def nf4(shape, nested=True):
    q = random_weight(shape, "cpu", nested=nested)
    return Weight(q), decode(q).double()


def fp8(shape, scaling="tensor", static=None):
    w8, scale = wf.quantize_8bit(torch.randn(shape) * shape[0] / 64, "fp8", scaling=scaling)
    values = wf.torch.functional.dequantize_8bit(w8, scale, dtype=torch.float32)
    return Weight(w8, scale, static and torch.tensor(static)), values.double()


def dense(shape):
    w = torch.randn(shape).bfloat16()
    return Weight(w), w.double()


def captured(layer, *calls):
    """The results of one graph for all the calls, and the names of its operators."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        name = "inductor" if calls[0][0].is_cuda else "aot_eager"
        return torch._dynamo.lookup_backend(name)(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(lambda *x: layer(*x), backend=backend, fullgraph=True, dynamic=False)
    for x in calls[0]:
        if x.ndim == 2:
            torch._dynamo.mark_dynamic(x, 0)
    with torch.inference_mode():
        results = [compiled(*call) for call in calls]
    (graph,) = graphs
    targets = [node.target for node in graph.graph.nodes if node.op.startswith("call")]
    return results, [getattr(x, "__name__", x).removesuffix(".default") for x in targets]


@pytest.mark.parametrize(
    ("makers", "operators", "weights"),
    [
        pytest.param([integers] * 3, ["gemm_4bit"], 1, id="int4"),
        pytest.param([partial(shuffled, seed=0)] * 3, ["gemm_4bit"], 1, id="one act-order"),
        pytest.param([shuffled] * 3, ["merged_gemm_4bit"], 3, id="three act-orders"),
        pytest.param([nf4] * 3, ["merged_gemm_4bit"], 3, id="nested"),
        pytest.param([nf4, partial(nf4, nested=False), nf4], ["gemm_4bit"], 1, id="partly nested"),
        pytest.param(
            [integers, integers, partial(integers, code="int8")], ["merged_gemm_4bit"], 2, id="4, 8"
        ),
        pytest.param([fp8, partial(fp8, scaling="row"), fp8], ["scaled_gemm"], 1, id="fp8"),
        pytest.param([partial(fp8, static=0.02)] * 3, ["scaled_gemm"], 1, id="static"),
        pytest.param(
            [partial(fp8, static=0.02), *[partial(fp8, static=0.03)] * 2], None, 2, id="two statics"
        ),
        pytest.param([partial(fp8, scaling="128x128")] * 3, None, 2, id="part of a block"),
        pytest.param([integers, dense, fp8], None, 3, id="mixed"),
    ],
)
def test_a_joined_layer_is_one_gemm_in_one_graph_for_any_tokens(device, makers, operators, weights):
    parts, values = zip(*(make((n, K)) for make, n in zip(makers, ROWS, strict=True)), strict=True)
    layer = JoinedLinear(parts, device)
    assert len(layer.weights) == weights
    bias = torch.randn(sum(ROWS), device=device).bfloat16()
    calls = [(torch.randn(m, K, device=device).bfloat16(), bias) for m in (9, 2, 300)]
    results, names = captured(layer, *calls)
    if operators:
        assert names == operators
    limit = 0.05 if any(part.scale is not None for part in parts) else 5e-3
    for (x, _), y in zip(calls, results, strict=True):
        if operators:  # a compiler may round a dense part in another way
            assert torch.equal(y, layer(x, bias))
        expected = x.cpu().double() @ torch.cat(values).T + bias.cpu()
        pairs = zip(y.split(ROWS, 1), expected.split(ROWS, 1), strict=True)
        assert max(error(*pair) for pair in pairs) < limit


def mixture(x, indices, weights, up, down):
    y = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(len(down)):
        gate, value = (x.double() @ up[expert].double().T).chunk(2, 1)
        factors = (weights * (indices == expert)).sum(1, keepdim=True)
        y += factors * ((silu(gate) * value) @ down[expert].double().T)
    return y


def routed(tokens, experts, hidden=128):
    weights, indices = torch.randn(tokens, experts).softmax(1).topk(2)
    return torch.randn(tokens, hidden), indices.int(), weights


def test_a_ranks_experts_are_one_operator_that_skips_padding_and_other_ranks(device):
    (up, up_values), (down, down_values) = integers((2, 128, 128)), integers((2, 128, 64))
    places = torch.tensor([-1, 0, -1, 1], dtype=torch.int32)
    layer = ExpertLayer(up, down, device, expert_map=places.to(device))
    calls = [routed(tokens, 4) for tokens in (9, 3, 40)]
    for _, indices, _ in calls:
        indices[-1] = -1
    moved = [(x.to(device).half(), i.to(device), w.to(device)) for x, i, w in calls]
    results, names = captured(layer, *moved)
    assert [name for name in names if name != "getitem"] == ["moe"]
    for (x, indices, weights), y in zip(calls, results, strict=True):
        local = torch.where(indices < 0, -1, places[indices])
        assert error(y, mixture(x.half(), local, weights, up_values, down_values)) < 3e-3


@pytest.mark.gpu
@pytest.mark.caching
@pytest.mark.parametrize("make", [integers, nf4, shuffled, fp8])
def test_a_cuda_graph_replays_both_kinds_of_layer(make):
    linear = JoinedLinear([make((n, 128))[0] for n in (64, 32, 32)], "cuda")
    up, down = integers((4, 128, 128))[0], integers((4, 128, 64))[0]
    experts = ExpertLayer(up, down, "cuda", expert_map=torch.arange(4).int().cuda())
    x, indices, weights = (each.cuda() for each in routed(5, 4))
    x, graph = x.bfloat16(), torch.cuda.CUDAGraph()
    experts(linear(x), indices, weights)
    with torch.cuda.graph(graph):
        y = experts(linear(x), indices, weights)
    for old, new in zip((x, indices, weights), routed(5, 4), strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(y, experts(linear(x), indices, weights))


class Rank:
    """Cuts a checkpoint's first layer as an engine's model does, with `narrow` and `copy_`."""

    def __init__(self, folder, rank=0, ranks=1, **options):
        self.rank, self.ranks = rank, ranks
        self.reader = Reader(
            Source(str(folder), {}), Options.parse(options), contextlib.ExitStack()
        )

    def record(self, shapes, load):
        parameters = [torch.empty(shape, device="meta") for shape in shapes]
        self.recorder = Recorder(parameters, self.reader.values)
        with self.recorder:
            entries = dict(self.reader.stream(self.recorder, torch.float32, NAMES))
            usual = {
                "w1": "gate_proj",
                "w3": "up_proj",
                "w2": "down_proj",
                "block_sparse_moe": "mlp",
            }
            rename = partial(re.sub, "|".join(usual), lambda match: usual[match[0]])
            load({rename(key): x for key, x in entries.items()}, *parameters)
        return parameters, [self.recorder.pieces(x, "the layer") for x in parameters]

    def own(self, x, axis):
        return x.chunk(self.ranks, axis)[self.rank]

    def linear(self, model, names, axis):
        keys = [f"{LAYER}.{name}.weight" for name in names]
        shapes = [self.own(model.get_parameter(key), axis).shape for key in keys]
        rows = [shape[0] for shape in shapes]

        def load(entries, parameter):
            for key, place in zip(keys, parameter.split(rows), strict=True):
                place.copy_(self.own(entries[key], axis))

        _, (pieces,) = self.record([(sum(rows), shapes[0][1])], load)
        self.pieces = pieces
        return linear_layer(self.reader, pieces, torch.float32, "cpu")

    def experts(self, experts, hidden, inner):
        def load(entries, up, down):
            for local, expert in enumerate(experts):
                *first, last = (entries[f"{LAYER}.mlp.experts.{expert}.{x}.weight"] for x in NAMES)
                for place, weight in zip(up[local].chunk(2), first, strict=True):
                    place.copy_(self.own(weight, 0))
                down[local] = self.own(last, 1)

        count, inner = len(experts), inner // self.ranks
        like, pieces = self.record([(count, 2 * inner, hidden), (count, hidden, inner)], load)
        return expert_layer(self.reader, pieces, like, "cpu")


def multiply(layer, x):
    return x @ layer.T if isinstance(layer, torch.Tensor) else layer(x)


def nbytes(weights):
    return sum(x.nbytes for weight in weights for x in weight.tensors.values())


QKV = [f"self_attn.{name}_proj" for name in "qkv"]


def check_ranks(folder, exact, ranks, limit, **options):
    """`exact` is dense. Gives each rank's layers."""
    block, x = exact.get_submodule(LAYER), torch.randn(5, 128)
    held, total, experts_total = [], 0, 0
    is_mixture = hasattr(block.mlp, "experts")
    last = "self_attn.o_proj" if is_mixture else "mlp.down_proj"
    whole = block.get_submodule(last).weight.detach()
    wide = torch.randn(5, whole.shape[1])
    if is_mixture:
        up, down = (w.detach() for w in block.mlp.experts.parameters())
        call = routed(7, len(down))
    for rank in (Rank(folder, index, ranks, **options) for index in range(ranks)):
        joined = rank.linear(exact, QKV, 0)
        weights = [rank.own(block.get_submodule(name).weight.detach(), 0) for name in QKV]
        assert error(multiply(joined, x), x.double() @ torch.cat(weights).double().T) < limit
        split = rank.linear(exact, [last], 1)
        takes_all = getattr(split, "columns", None) is not None
        total += multiply(split, wide if takes_all else rank.own(wide, 1))
        held.append([joined, split])
        if is_mixture:
            held[-1].append(rank.experts(range(len(down)), *down.shape[1:]))
            experts_total += held[-1][-1](*call)
    assert error(total, wide.double() @ whole.double().T) < limit
    if is_mixture:
        assert error(experts_total, mixture(*call, up, down)) < limit
    return held


# Two ranks would cut their blocks of FP8, or their groups at a column that is no multiple of 32.
UNCUT = re.compile("modelopt blocks|short group|fp8 experts of|fp8 weights, experts")


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "gpt-oss"])
def test_the_ranks_parts_of_any_format_make_the_whole(name, tmp_path):
    exact = VARIANTS[name].write(tmp_path)
    ranks = 1 if UNCUT.search(name) else 2
    limit = 1e-5 if name in WEIGHT_ONLY else 0.1 if name in ROUNDING_INPUTS else 0.01
    (layers, *_) = check_ranks(tmp_path, exact, ranks, limit)
    assert any(isinstance(layer, JoinedLinear | ExpertLayer) for layer in layers)
    for weight in layers[2].weights if len(layers) > 2 else ():
        assert not isinstance(weight, torch.Tensor)


def stored(folder, architecture, scheme, **options):
    """Saves a quantised model in `folder`, and gives a dense one with its values."""
    model = wf.torch.convert(tiny_model(architecture, torch.float32), scheme, **options)
    saved(model, folder)
    return model.dequantize(torch.float32)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(("scheme", "limit"), [("nf4", 1e-5), ("nvfp4", 1e-5), ("int8", 0.03)])
def test_so_do_those_of_what_wavefit_saves(architecture, scheme, limit, tmp_path):
    exact = stored(tmp_path, architecture, scheme)
    for ranks in (1, 4):
        check_ranks(tmp_path, exact, ranks, limit)


@pytest.mark.parametrize("scheme", ["nf4", "act-order"])
def test_a_rank_holds_only_its_own_part(scheme, tmp_path):
    if scheme == "nf4":
        exact = stored(tmp_path, "llama", scheme)
    else:
        writer = partial(gptq, group=32, sym=False, orders="own")
        config = gptq_config(group_size=32, sym=False, desc_act=True)
        exact = Variant("llama", writer, config).write(tmp_path)
    (whole,), halves = (check_ranks(tmp_path, exact, ranks, 1e-5) for ranks in (1, 2))
    for half in halves:
        for part, layer in zip(half, whole, strict=True):
            assert nbytes(part.weights) < 0.56 * nbytes(layer.weights)


@pytest.mark.parametrize("scheme", ["nf4", "int4", "mxfp4", "fp8"])
def test_a_plain_checkpoint_gets_the_values_of_from_pretrained(scheme, tmp_path):
    saved(tiny_model("qwen3_moe", torch.float32), tmp_path)
    exact = wf.torch.from_pretrained(tmp_path, scheme).dequantize()
    options = {} if scheme == "nf4" else {"scheme": scheme}
    ((*linears, experts),) = check_ranks(
        tmp_path, exact, 1, 0.1 if scheme == "fp8" else 1e-5, **options
    )
    assert {w.scheme for layer in (*linears, experts) for w in layer.weights} == {scheme}


@pytest.mark.parametrize("experts", [range(12), range(6, 12)])
def test_whole_experts_keep_their_nested_scales(experts, tmp_path):
    exact = stored(tmp_path, "qwen3_moe", "nf4").get_submodule(f"{LAYER}.mlp.experts")
    layer = Rank(tmp_path).experts(experts, 128, 128)
    for weight, values in zip(layer.weights, exact.parameters(), strict=True):
        assert weight.quantized.nested
        assert torch.equal(weight.dequantize(torch.float32), values[experts.start :])


def test_a_weight_that_is_split_only_to_be_joined_is_not_cut(llama):
    key = f"{LAYER}.mlp.up_proj.weight"

    def load(entries, parameter):
        for place, part in zip(parameter.split(100), entries[key].split(100), strict=True):
            place.copy_(part)

    _, (pieces,) = Rank(llama[0]).record([(256, 128)], load)
    assert pieces == [Region(key, 0, range(256), range(128))]


def test_experts_that_cannot_be_stacked_are_dequantised_with_a_warning(tmp_path):
    writer = by_name(**{"1.w3": partial(gptq, group=32), "": gptq})
    config = gptq_config(dynamic={r".*1\.w3": {"group_size": 32}})
    exact = Variant("mixtral", writer, config).write(tmp_path)
    with pytest.warns(UserWarning, match="differ in format"):
        check_ranks(tmp_path, exact, 2, 1e-5)


def test_skipped_modules_stay_dense_beside_the_others(tmp_path):
    model = saved(tiny_model("qwen3_moe", torch.float32), tmp_path)
    skip = ["k_proj", "o_proj", "experts"]
    exact = wf.torch.from_pretrained(model, "nf4", skip=skip).dequantize()
    ((joined, split, experts),) = check_ranks(tmp_path, exact, 1, 1e-5, skip=skip)
    assert [isinstance(w, torch.Tensor) for w in joined.weights] == [False, True, False]
    assert all(isinstance(w, torch.Tensor) for w in (split, *experts.weights))


def test_a_cut_through_a_block_is_refused_with_the_sizes_that_work(tmp_path):
    model = tiny_model("llama", torch.float32, intermediate_size=512)
    saved(wf.torch.convert(model, "fp8", scaling="block"), tmp_path)
    rank = Rank(tmp_path, 1, 8)
    with pytest.raises(CutError, match=r"down_proj.* 512 columns.*multiples of 128.* takes 64"):
        rank.linear(model, ["mlp.down_proj"], 1)
    assert rank.reader.fitting_ranks(rank.pieces, 8) == [1, 2, 4]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, stored(folder, "llama", "nf4")


def test_a_weight_that_the_model_rearranges_or_keeps_dense_has_its_values(llama):
    key, rank, head = f"{LAYER}.self_attn.q_proj.weight", Rank(llama[0]), torch.empty(64, 128)

    def interleaved(w):
        return w.view(2, 64, 128).transpose(0, 1).reshape(128, 128)

    def load(entries, parameter):
        head.copy_(entries[key.replace("q_proj", "k_proj")][64:])
        parameter.copy_(interleaved(entries[key]))

    _, (pieces,) = rank.record([(128, 128)], load)
    weight = linear_layer(rank.reader, pieces, torch.float32, "cpu")
    assert torch.equal(weight, interleaved(llama[1].get_parameter(key)))
    assert torch.equal(head, llama[1].get_parameter(key.replace("q_proj", "k_proj"))[64:])
    assert rank.recorder.rearranged == {key}


def test_a_contiguous_copy_of_a_part_is_still_quantised(llama):
    key = f"{LAYER}.mlp.down_proj.weight"
    _, (pieces,) = Rank(llama[0]).record(
        [(64, 32)], lambda x, w: w.copy_(x[key][64:, 32:64].contiguous())
    )
    assert pieces == [Region(key, 0, range(64, 128), range(32, 64))]


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (lambda w, x: w[:64].copy_(x[:64]), "nothing for the layer, from row 64"),
        (lambda w, x: (w.copy_(x), w[3:9].copy_(x[:6])), "row 3 of the layer twice"),
        (lambda w, x: w[:, :64].copy_(x[:, :64]), "part of a weight's rows"),
        (lambda w, x: w.copy_(x).mul_(2), "aten.mul_"),
        (lambda w, x: w.copy_(x.mul_(2)), "changes .*q_proj"),
        (lambda w, x: w.copy_(torch.ones(128, 128).to(w.device)), "cannot follow"),
        (lambda w, x: w.copy_(x.t()), "transposes .*q_proj"),
    ],
)
def test_a_load_that_cannot_be_followed_is_refused(llama, load, words):
    def build(rank):
        key = f"{LAYER}.self_attn.q_proj.weight"
        _, (pieces,) = rank.record([(128, 128)], lambda entries, w: load(w, entries[key]))
        linear_layer(rank.reader, pieces, torch.float32, "cpu")

    with pytest.raises(ValueError, match=words):
        build(Rank(llama[0]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bits": 4}, "no option 'bits'; it has scheme, "),
        ({"scheme": "int3"}, "scheme is 'int3'"),
        ({"scheme": "int4"}, "already in nf4"),
        ({"nested": "false"}, "must be true or false"),
        ({"skip": 3}, "skip is 3"),
        ({"skip": "attention"}, "no module of that name"),
        ({"skip": "mlp"}, "already quantised"),
    ],
)
def test_bad_options_are_refused(llama, options, words):
    with pytest.raises(ValueError, match=words):
        Rank(llama[0], **options)
