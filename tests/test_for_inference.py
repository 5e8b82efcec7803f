"""`generate` on a prepared model gives what it gives on a plain one."""

import logging
from functools import partial

import pytest
import torch
import transformers
from recorded_graphs import (
    Graphs,
    assert_same_logits,
    generate,
    model_of,
    prepared_copy,
    prompt,
)

import wavefit as wf
from support import run_python
from wavefit.integrations.inference import choice, fused, pool
from wavefit.integrations.inference import graphs as real_graphs
from wavefit.integrations.inference.mixture import mixture

pytestmark = pytest.mark.filterwarnings("error:generate")

FUSED, FORWARD = {"FusedStep"}, {"ForwardStep"}
# A last bit can move an input to the next FP8 code, which is up to an eighth away.
FP8_TOLERANCE = 0.2
GROUPED = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SLIDING = GROUPED | {"sliding_window": 4}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": (GROUPED | {"attention_bias": True, "mlp_bias": True}, FUSED),
    "mistral": (SLIDING, FUSED),
    "qwen2": (MIXED | {"use_sliding_window": True}, FUSED),
    "qwen3": (GROUPED, FUSED),
    "gemma2": (MIXED, FORWARD),
    "gemma3_text": (MIXED, FORWARD),
    "phi3": (SLIDING, FORWARD),
    "olmo2": (GROUPED, FORWARD),
    "gpt2": ({}, FORWARD),
    "bloom": ({}, FORWARD),
    "mixtral": (SLIDING, FUSED),
    "qwen3_moe": ({}, FUSED),
    "olmoe": ({}, FORWARD),
    "gpt_oss": (MIXED, FORWARD),
    "deepseek_v3": ({}, FORWARD),
}


@pytest.fixture
def graphs(monkeypatch):
    return Graphs(monkeypatch)


@pytest.fixture(scope="module")
def llama(device):
    torch.manual_seed(0)
    return model_of("llama", device, tie_word_embeddings=False)  # or it repeats one token


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_one_graph_serves_prompts_of_any_length_and_padding(architecture, device, graphs):
    changes, kinds = ARCHITECTURES[architecture]
    plain = model_of(architecture, device, **changes)
    fast = prepared_copy(plain)
    for lengths in ((9, 5), (2, 2), (1, 7)):
        assert_same_logits(fast, plain, prompt(device, lengths))
        assert graphs.take_steps() == kinds
    assert graphs.captures == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", [None, "nf4", "fp8", "int8", "int4"])
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "qwen3_moe"])
def test_fused_layers_agree_within_rounding(architecture, scheme, dtype, device, graphs):
    # With every expert chosen, rounding cannot change the choice.
    routing = {"num_experts": 2, "norm_topk_prob": True} if "moe" in architecture else {}
    plain = model_of(architecture, device, scheme, dtype, **GROUPED, **routing)
    tolerance = {"fp8": FP8_TOLERANCE, "int8": 0.05}.get(scheme, 4 * torch.finfo(dtype).eps)
    assert_same_logits(prepared_copy(plain), plain, tolerance=tolerance)
    assert graphs.take_steps() == FUSED


@pytest.mark.parametrize("normalizes", [True, False])
def test_a_fused_layer_routes_as_the_model_does(device, normalizes):
    model = model_of("qwen3_moe", device, "nf4", torch.float16, norm_topk_prob=normalizes)
    block, x = model.model.layers[0].mlp, torch.randn(9, 128, device=device).half()
    with torch.no_grad():
        found, expected = mixture(block, x).float(), block(x[None])[0].float()
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize(
    "conversions",
    [
        [{"scheme": "fp8", "scaling": "tensor", "quantize_head": True}],
        [{"scheme": "fp8", "scaling": "block"}],
        [{"scheme": "fp4", "nested": False, "block_size": 32, "quantize_head": True}],
        [{"scheme": "nf4", "skip": ["k_proj", "down_proj"]}],
        [{"scheme": "nf4", "compute_dtype": torch.bfloat16}],
        [
            {"scheme": "nf4", "skip": ["v_proj", "down_proj"]},
            {"scheme": "int8", "skip": ["q_proj", "k_proj", "o_proj", "gate_proj", "up_proj"]},
        ],
        [
            {"scheme": "mxfp4", "skip": "up_proj"},
            {"scheme": "nvfp4", "skip": ["self_attn", "gate_proj", "down_proj"]},
        ],
    ],
    ids=["tensor", "block", "fp4", "partly dense", "compute type", "two schemes", "packed"],
)
def test_any_projection_has_a_place_in_a_fused_layer(conversions, device, graphs):
    plain = model_of("qwen2", device, None, torch.float16)
    for options in conversions:
        wf.torch.convert(plain, **options)
    tolerance = FP8_TOLERANCE if conversions[0]["scheme"] == "fp8" else 0.06
    assert_same_logits(prepared_copy(plain), plain, tolerance=tolerance)
    assert graphs.take_steps() == FUSED


@pytest.mark.parametrize(
    ("scheme", "launches"),
    [
        ("nvfp4", "rms_norm merged_gemm_4bit decode_attention gemm_4bit rms_norm merged_gemm_4bit "
         "gemm_4bit"),
        ("nf4", "rms_norm merged_gemm_4bit decode_attention gemm_4bit rms_norm merged_gemm_4bit "
         "gemm_4bit"),
        ("fp8", "rms_norm scaled_gemm decode_attention quantize_8bit scaled_gemm rms_norm "
         "scaled_gemm swiglu scaled_gemm"),
    ],
)  # fmt: skip
def test_a_fused_layer_runs_no_kernel_of_pytorch(scheme, launches, graphs):
    generate(prepared_copy(model_of("llama", "cpu", scheme, torch.bfloat16)))
    assert graphs.recorder.launches == [*launches.split() * 2, "rms_norm", "gemm"]
    assert len(graphs.recorder.operators) == 3  # the embedding, the angles and the counters


@pytest.mark.parametrize("target", ["sm_80", "gfx950"])
@pytest.mark.parametrize(("scheme", "tolerance"), [("nf4", 0.03), ("fp8", 0.12)])
def test_the_fused_step_runs_on_simulated_kernels(scheme, tolerance, target, graphs):
    plain = model_of("qwen2", "cpu", scheme, torch.bfloat16)
    with wf.simulate(target):
        assert_same_logits(prepared_copy(plain), plain, tolerance=tolerance, max_new_tokens=2)
    assert graphs.take_steps() == FUSED


def test_on_the_cpu_the_fused_step_needs_no_graph(graphs, monkeypatch):
    monkeypatch.setattr(real_graphs, "exist_on", lambda device: False)
    plain = model_of("llama")
    assert_same_logits(prepared_copy(plain), plain)
    assert graphs.steps == ["no graph"] * 5


def test_a_layer_that_computes_something_else_is_not_fused(device, graphs, monkeypatch):
    plain = model_of("llama", device)
    kind = type(plain.model.layers[0].mlp)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: 1.2 * forward(self, x))
    with pytest.warns(UserWarning, match="layer 0 could not be fused"):
        assert_same_logits(prepared_copy(plain), plain)
    assert graphs.take_steps() == FORWARD


def test_a_window_that_only_the_cache_knows_of_is_kept(device, graphs):
    plain = model_of("olmo2", device, sliding_window=4)
    assert_same_logits(prepared_copy(plain), plain)
    assert graphs.take_steps() == FORWARD


def test_holes_in_the_mask_and_a_callers_positions_are_followed(llama, device, graphs):
    fast, inputs = prepared_copy(llama), prompt(device)
    positions = torch.arange(9, device=device).expand(2, 9)
    assert_same_logits(fast, llama, inputs | {"position_ids": positions // 2})
    assert graphs.take_steps() == FUSED
    assert_same_logits(fast, llama, inputs | {"position_ids": positions * 50})
    inputs["attention_mask"][0, 3] = 0
    assert_same_logits(fast, llama, inputs)
    assert graphs.take_steps() == FORWARD


class Streamer:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens)

    def end(self):
        self.calls.append(torch.tensor(-1))


SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9}
FREQUENT_EOS = {"eos_token_id": list(range(2, 96, 4)), "max_new_tokens": 40}
OPTIONS = {
    "greedy": {},
    "two tokens": {"max_new_tokens": 2},
    "eos": FREQUENT_EOS,
    "eos at once": {"eos_token_id": list(range(96))},
    "min_new_tokens": {"eos_token_id": [*range(90), 500], "min_new_tokens": 3},
    "min_length": {"eos_token_id": list(range(90)), "min_length": 13},
    "sampled": SAMPLED,
    "sampled to eos": SAMPLED | FREQUENT_EOS,
    "min_p": {"do_sample": True, "top_k": 0, "min_p": 0.1},
    "several sequences": SAMPLED | {"num_return_sequences": 2},
    "penalties": SAMPLED | FREQUENT_EOS | {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "guidance": {"guidance_scale": 1.5},
    "chunked prompt": {"prefill_chunk_size": 4},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_tokens_streamer_and_generator_are_the_same(options, llama, device, graphs):
    def outcome(model):
        streamer = Streamer()
        tokens = generate(model, streamer=streamer, **options)
        assert tokens.shape[1] < 40  # EOS has come, where the limit is long
        return tokens, streamer.calls, torch.rand(4, device=device)

    torch.testing.assert_close(outcome(prepared_copy(llama)), outcome(llama), rtol=0, atol=0)
    assert graphs.take_steps() == FUSED


@pytest.mark.parametrize(("distinct", "is_corrected"), [(500, False), (6, True)])
def test_ties_are_sampled_as_transformers_does(distinct, is_corrected, device, graphs, monkeypatch):
    plain = model_of("qwen2", device, vocab_size=3000)
    rows = plain.lm_head.weight.data
    # With one weight in a row, equal rows give equal logits in any order of summation.
    rows.zero_()[:, 0] = (torch.randperm(3000) % distinct / distinct - 0.5).to(device)
    if device == "cpu":  # a GPU's sort is stable without being asked
        monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))
    retreats, retreat = [], pool.Step.retreat
    monkeypatch.setattr(pool.Step, "retreat", lambda *args: retreats.append(retreat(*args)))

    def outcome(model):
        tokens = generate(model, **SAMPLED | {"top_p": 0.6, "max_new_tokens": 24})
        return tokens, torch.rand(4, device=device)

    torch.testing.assert_close(outcome(prepared_copy(plain)), outcome(plain), rtol=0, atol=0)
    assert bool(retreats) == is_corrected


def test_a_callers_processor_and_criterion_see_the_same_calls(llama, graphs):
    def calls(model):
        seen = []

        def processor(ids, scores):
            seen.append(ids)
            return scores

        def criterion(ids, scores, **_):
            seen.append(ids)
            return ids[:, -1] % 7 == 0

        options = {"logits_processor": [processor], "stopping_criteria": [criterion]}
        return seen, generate(model, **options, **FREQUENT_EOS)

    torch.testing.assert_close(calls(prepared_copy(llama)), calls(llama))
    assert graphs.take_steps() == FUSED


def test_the_next_step_is_queued_before_a_token_is_read(llama, graphs):
    class Counter(Streamer):
        def put(self, tokens):
            self.calls.append(len(graphs.steps))

    streamer = Counter()
    generate(prepared_copy(llama), streamer=streamer, max_new_tokens=4)
    assert streamer.calls[:-1] == [0, 1, 2, 3, 3]


def test_no_step_runs_past_the_last_learned_position(device, graphs):
    plain = model_of("gpt2", device, max_position_embeddings=12)
    options = {"stopping_criteria": [lambda ids, _: ids[:, 0] * 0 + ids.shape[1] > 12]}
    assert_same_logits(prepared_copy(plain), plain, max_new_tokens=30, **options)
    assert graphs.take_steps() == FORWARD


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2"])
def test_the_returned_cache_and_scores_are_the_callers_to_keep(architecture, device, graphs):
    plain = model_of(architecture, device, **ARCHITECTURES[architecture][0])
    fast = prepared_copy(plain)
    options = SAMPLED | FREQUENT_EOS | {"return_dict_in_generate": True, "output_scores": True}
    found, expected = generate(fast, **options), generate(plain, **options)
    generate(fast, prompt(device, seed=2))
    assert graphs.captures == 1
    assert (type(found), list(found)) == (type(expected), list(expected))

    def contents(output):
        *tensors, cache = output.values()
        # What the padding caches is never read, and depends on the attention kernel.
        seen = [(x.keys[:, :, -5:], x.values[:, :, -5:]) for x in cache.layers]
        return tensors, seen, [(x.keys.shape, x.get_seq_length()) for x in cache.layers]

    torch.testing.assert_close(contents(found), contents(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
def test_the_cache_grows_with_the_text(architecture, device, graphs, monkeypatch):
    monkeypatch.setattr(pool, "MIN_CAPACITY", 4)
    plain = model_of(architecture, device, **ARCHITECTURES[architecture][0])
    assert_same_logits(prepared_copy(plain), plain, max_new_tokens=12)
    assert graphs.captures == 3  # for 12, 16 or 24 tokens
    assert graphs.take_steps() == ARCHITECTURES[architecture][1]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_one_token_needs_no_graph(architecture, device, graphs):
    plain = model_of(architecture, device, **ARCHITECTURES[architecture][0])
    assert_same_logits(prepared_copy(plain), plain, max_new_tokens=1)
    assert graphs.captures == 0


def test_a_long_prompt_is_left_to_transformers(llama, graphs, monkeypatch):
    monkeypatch.setattr(fused, "_MAX_PROMPT_TOKENS", 17)
    monkeypatch.setattr(fused, "PromptAttention", None)
    found, expected = assert_same_logits(prepared_copy(llama), llama)
    assert torch.equal(found.logits[0], expected.logits[0])
    assert graphs.take_steps() == FUSED


@pytest.mark.parametrize("size", [96, 1024, 1000, 1001])
def test_the_greedy_choice_takes_the_first_of_equal_logits(size, device):
    logits = torch.randint(0, 40, (50, size)).to(device, torch.bfloat16)
    logits[3, 70] = torch.nan
    assert torch.equal(choice.quick_choice([], False, logits)(logits), logits.argmax(-1))


def test_a_large_limit_takes_no_memory(llama, graphs):
    fast = prepared_copy(llama)
    generate(fast, eos_token_id=list(range(96)), max_new_tokens=10**9)
    assert [step.capacity for step in fast._wavefit_decoder.pool.idle] == [256]


def own_cache(model):
    return {"past_key_values": transformers.DynamicCache(config=model.config)}


FALLBACKS = {
    "beams": (lambda model: {"num_beams": 2}, None),
    "assistant": (lambda model: {"assistant_model": model}, None),
    "cache": (own_cache, "the caller gave a cache"),
    "static": (lambda _: {"cache_implementation": "static", "disable_compile": True}, "default"),
    "no cache": (lambda model: {"use_cache": False}, "default"),
    "hidden states": (lambda model: {"output_hidden_states": True}, "output_hidden_states"),
    "embeddings": (lambda m: {"inputs_embeds": m.model.embed_tokens.weight[None, :9]}, "embeds"),
}


@pytest.mark.parametrize(("options", "reason"), FALLBACKS.values(), ids=FALLBACKS)
def test_other_calls_are_left_to_transformers(options, reason, llama, device, graphs, caplog):
    caplog.set_level(logging.INFO, "wavefit")
    fast, inputs = prepared_copy(llama), prompt(device, [9])
    found = generate(fast, inputs, **options(fast))
    assert torch.equal(found, generate(llama, inputs, **options(llama)))
    assert not graphs.steps
    assert reason is None or reason in caplog.text


def hooked(model):
    count = iter(range(1000))
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: y + next(count))


def with_own_forward(model):
    mlp, count = model.model.layers[0].mlp, iter(range(1000))
    mlp.forward = lambda x: x + next(count)


@pytest.mark.parametrize(
    ("architecture", "changes", "alter", "reason"),
    [
        ("llama", {}, hooked, "has a forward hook"),
        ("llama", {}, with_own_forward, "has had a method replaced"),
        ("llama", {"attention_dropout": 0.5}, torch.nn.Module.train, "training mode"),
        ("llama", {}, lambda m: m.register_buffer("x", torch.ones(1, device="meta")), "on meta"),
        (
            "llama",
            {
                "max_position_embeddings": 10,
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
            },
            id,
            "RoPE",
        ),
        ("falcon_mamba", {}, id, "cache"),
    ],
)
def test_other_models_are_left_to_transformers(
    architecture, changes, alter, reason, graphs, caplog
):
    caplog.set_level(logging.INFO, "wavefit")
    plain = model_of(architecture, **changes)
    fast = prepared_copy(plain)
    alter(plain), alter(fast)
    assert torch.equal(generate(fast), generate(plain))
    assert not graphs.steps
    assert reason in caplog.text


class ReadsOnTheHost(torch.nn.Module):
    def forward(self, x):
        return x * x.abs().max().item()


class Counts(torch.nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1
        return x


@pytest.mark.parametrize("module", [ReadsOnTheHost, Counts])
def test_a_step_that_cannot_be_captured_is_left_to_transformers(module, device, graphs):
    plain = model_of("olmo2", device)
    plain.model.layers[0].mlp.act_fn = module().eval()
    fast = prepared_copy(plain)
    with pytest.warns(UserWarning, match="could not be captured"):
        assert torch.equal(generate(fast, **SAMPLED), generate(plain, **SAMPLED))
    assert (graphs.captures, graphs.steps) == (0, [])


@pytest.mark.gpu
@pytest.mark.subprocess
def test_pytorch_still_works_after_a_failed_capture():
    run_python("""import pytest, torch
from wavefit.integrations.inference.graphs import capture
x = torch.ones(4, device="cuda")
with pytest.raises(RuntimeError):
    capture(lambda: x * (x + 1).sum().item(), x.device)
assert torch.rand(4, device="cuda").max() < 1
assert capture(lambda: x + 1, x.device)().tolist() == [2] * 4""")


def test_only_a_model_that_generates_is_taken():
    with pytest.raises(TypeError, match="model is a Linear, but must be a transformers model"):
        wf.torch.for_inference(torch.nn.Linear(2, 2))
