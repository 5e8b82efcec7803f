"""A prepared model that is changed, copied, saved or shared never replays a stale graph."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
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
from wavefit.integrations.inference import pool

pytestmark = pytest.mark.filterwarnings("error:generate")


@pytest.fixture
def graphs(monkeypatch):
    return Graphs(monkeypatch)


def idle_steps(model):
    return model._wavefit_decoder.pool.idle


def other_weights(model, scheme):
    torch.manual_seed(5)
    return model_of(model.config.model_type, model.device, scheme, model.dtype).state_dict()


def new_data(model, _):
    norm = model.model.layers[0].post_attention_layernorm
    norm.weight.data = norm.weight.data * 3


def write_unseen(model, _):
    """Writes through `data` leave a parameter's version as it was."""
    layer = model.model.layers[0]
    layer.self_attn.v_proj.weight.data.mul_(3)
    if layer.self_attn.v_proj.bias is not None:
        layer.self_attn.v_proj.bias.data.add_(2)
    model.model.rotary_emb.inv_freq.data.mul_(2)


def set_attribute(model, _):
    model.model.layers[0].self_attn.scaling *= 4


def swap_layers(model, _):
    mlp = model.model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj


CHANGES = {  # and whether the graph stays
    "load": (lambda m, scheme: m.load_state_dict(other_weights(m, scheme)), True),
    "write": (write_unseen, True),
    "assign": (lambda m, scheme: m.load_state_dict(other_weights(m, scheme), assign=True), False),
    "data": (new_data, False),
    "attribute": (set_attribute, False),
    "swap": (swap_layers, False),
    "cast": (lambda model, _: torch.nn.Module.half(model), False),
}


@pytest.mark.parametrize(("change", "stays"), CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(
    ("architecture", "scheme"), [("qwen2", "nf4"), ("qwen2", "int8"), ("olmo2", "nf4")]
)
def test_a_change_reaches_the_next_call(architecture, scheme, change, stays, device, graphs):
    plain = model_of(architecture, device, scheme)
    fast = prepared_copy(plain)
    generate(fast)
    change(plain, scheme), change(fast, scheme)
    assert_same_logits(fast, plain, tolerance=0.02)
    assert graphs.captures == (1 if stays else 2)


def test_a_weight_of_another_format_is_loaded_into_the_same_bytes(device, graphs):
    plain = model_of("qwen2", device)
    fast = prepared_copy(plain)
    generate(fast)
    for model in (plain, fast):
        model.load_state_dict(other_weights(model, "fp4"))
    assert_same_logits(fast, plain)
    assert graphs.captures == 2


def test_a_change_to_the_config_reaches_the_next_call(device, graphs):
    plain = model_of("mistral", device, sliding_window=6)
    fast = prepared_copy(plain)
    generate(fast)
    plain.config.sliding_window = fast.config.sliding_window = 3
    assert_same_logits(fast, plain)
    assert graphs.captures == 2


def test_a_hook_runs_for_as_long_as_it_is_there(graphs):
    fast, calls = prepared_copy(model_of("llama")), []
    generate(fast, output_hidden_states=True, return_dict_in_generate=True)  # which leaves hooks
    generate(fast)
    assert graphs.take_steps() == {"FusedStep"}
    with fast.lm_head.register_forward_hook(lambda *_: calls.append(1)):
        generate(fast)
    assert (len(calls), graphs.take_steps()) == (6, set())
    generate(fast)
    assert graphs.take_steps() == {"FusedStep"}


@pytest.mark.parametrize("architecture", ["llama", "olmo2"])
def test_adapters_are_added_switched_disabled_and_merged(architecture, device, graphs):
    def adapt(model, name):
        torch.manual_seed(len(name))
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["v_proj", "down_proj"], init_lora_weights=False
        )
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
            return model.eval()
        return peft.get_peft_model(model, config, name).eval()

    def check(models):
        assert_same_logits(*models)
        assert graphs.take_steps() == {"FusedStep" if architecture == "llama" else "ForwardStep"}

    plain = model_of(architecture, device)
    models = [prepared_copy(plain), plain]
    check(models)
    models = [adapt(adapt(model, "one"), "other") for model in models]
    check(models)
    for model in models:
        model.set_adapter("other")
    check(models)
    with models[0].disable_adapter(), models[1].disable_adapter():
        check(models)
    check(models)
    for model in models:
        model.base_model.model.model.layers[0].mlp.down_proj.scaling["other"] *= 2
    check(models)
    assert_same_logits(*models, adapter_names=["one", "other"])
    assert not graphs.steps
    assert wf.torch.for_inference(models[0]) is models[0]
    check(models)
    check([model.merge_and_unload() for model in models])


@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
def test_values_and_files_are_the_same_and_no_weight_is_held_twice(
    scheme, device, graphs, tmp_path
):
    plain = model_of("qwen2", device, scheme, torch.bfloat16)
    fast = prepared_copy(plain)
    expected = generate(fast)

    def held_bytes(model):
        layers = [x for x in model.modules() if getattr(x, "stored", None)]
        storages = [x.stored.tensors["packed"].untyped_storage() for x in layers]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def files(model, folder):
        model.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    assert held_bytes(fast) == held_bytes(plain)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert files(fast, tmp_path / "fast") == files(plain, tmp_path / "plain")
    sizes = [len(pickle.dumps(model.model.layers[0].mlp.up_proj)) for model in (fast, plain)]
    assert sizes[0] == pytest.approx(sizes[1], abs=100)
    file = io.BytesIO()
    torch.save(fast, file)
    twins = [copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    fast.model.layers[0].mlp.up_proj.weight.zero_()
    for twin in twins:
        assert torch.equal(generate(twin), expected)
    assert graphs.captures == 3


@pytest.mark.slow
@pytest.mark.subprocess
def test_a_pickled_model_is_still_prepared_in_another_process(tmp_path):
    torch.save(prepared_copy(model_of("llama")), tmp_path / "model.pt")
    code = """import torch
model = torch.load("model.pt", weights_only=False)
model.generate(torch.ones(1, 3).long(), max_new_tokens=3)
assert len(model._wavefit_decoder.pool.idle) == 1"""
    run_python(code, cwd=tmp_path)


def test_moving_preparing_again_or_deleting_frees_the_cache_at_once(device, graphs):
    def cache_after_a_call(model):
        generate(model)
        graphs.recorder = None
        return weakref.ref(idle_steps(model)[0].states[0])

    fast = prepared_copy(model_of("llama", device))
    gc.disable()
    try:
        cache = cache_after_a_call(fast)
        assert fast.to(device) is fast
        assert cache() is not None
        wf.torch.for_inference(fast)
        assert cache() is None
        moved = copy.deepcopy(fast)
        cache = cache_after_a_call(moved)
        moved.to("meta")
        assert cache() is None
        cache = cache_after_a_call(fast)
        del fast
        assert cache() is None
    finally:
        gc.enable()


def test_an_idle_step_keeps_no_replaced_weight():
    fast = prepared_copy(model_of("llama", scheme=None))
    generate(fast)
    dense = weakref.ref(fast.model.layers[0].mlp.up_proj.weight)
    wf.torch.convert(fast, "nf4")
    assert idle_steps(fast)
    assert dense() is None


def test_memory_is_bounded_over_many_shapes(device, graphs, monkeypatch):
    assert len({pool.capacity_for(tokens) for tokens in range(1, 2**17)}) < 20
    monkeypatch.setattr(pool, "MAX_IDLE_STEPS", 3)
    fast = prepared_copy(model_of("qwen2", device))
    for batch in (1, 2, 3, 2, 4, 2):
        generate(fast, prompt(device, [3 * batch] * batch), max_new_tokens=2)
    assert ([len(step.tokens) for step in idle_steps(fast)], graphs.captures) == ([3, 4, 2], 4)
    monkeypatch.setattr(pool, "MAX_IDLE_BYTES", idle_steps(fast)[-1].nbytes)
    generate(fast, prompt(device, [3] * 5), max_new_tokens=2)
    assert [len(step.tokens) for step in idle_steps(fast)] == [2, 5]


def test_a_call_with_no_memory_for_the_cache_is_left_to_transformers(graphs, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    plain = model_of("llama")
    fast = prepared_copy(plain)
    with monkeypatch.context() as patch:
        patch.setattr(pool.FusedStep, "__init__", fail)
        assert torch.equal(generate(fast), generate(plain))
    assert not graphs.steps
    generate(fast)
    assert graphs.take_steps() == {"FusedStep"}


@pytest.mark.parametrize("architecture", ["llama", "olmo2"])
def test_inference_mode_and_an_interrupted_call_leave_a_usable_step(architecture, device, graphs):
    def interrupt(ids, scores):
        if ids.shape[1] == 12:
            raise KeyboardInterrupt
        return scores

    plain = model_of(architecture, device)
    fast = prepared_copy(plain)
    with torch.inference_mode(), pytest.raises(KeyboardInterrupt):
        generate(fast, logits_processor=[interrupt])
    for state in idle_steps(fast)[0].states:
        state.fill_(torch.nan)
    assert_same_logits(fast, plain)
    assert graphs.captures == 1


@pytest.mark.parametrize("architecture", ["llama", "olmo2"])
def test_threads_decode_side_by_side(architecture, device, graphs):
    plain = model_of(architecture, device)
    fast, barrier = prepared_copy(plain), threading.Barrier(3, timeout=60)

    def in_step(ids, scores):
        barrier.wait()
        return scores

    def call(seed):
        return fast.generate(**prompt(device, seed=seed), logits_processor=[in_step], **options)

    options = {"max_new_tokens": 6, "pad_token_id": 0}
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(call, range(6)))
    for seed, tokens in enumerate(found):
        assert torch.equal(tokens, plain.generate(**prompt(device, seed=seed), **options))
    assert graphs.captures == 3


def test_no_capture_starts_while_transformers_may_be_sampling(device, graphs):
    plain = model_of("llama", device)
    fast = prepared_copy(plain)

    def nested(ids, scores):
        assert torch.equal(generate(fast), generate(plain))
        return scores

    generate(fast, max_new_tokens=1, use_cache=False, do_sample=True, logits_processor=[nested])
    assert (graphs.captures, graphs.take_steps()) == (0, {"no graph"})
    generate(fast)
    assert (graphs.captures, graphs.take_steps()) == (1, {"FusedStep"})


@pytest.mark.gpu
def test_each_stream_has_its_own_graph(graphs):
    plain = model_of("llama", "cuda")
    fast, expected = prepared_copy(plain), generate(plain)
    for stream in (torch.cuda.Stream(), torch.cuda.current_stream()) * 2:
        with torch.cuda.stream(stream):
            assert torch.equal(generate(fast), expected)
    assert graphs.captures == 2
