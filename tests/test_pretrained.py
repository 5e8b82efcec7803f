"""Opening and saving transformers' checkpoints, beside the tools whose formats they are."""

import copy
import io
import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import MIXTURES, edit_config, logits, saved, tiny_model, tokens, with_bitsandbytes

import wavefit as wf
from support import ROOT, assert_same_bits, relative_error, run_python
from wavefit.torch import Linear4bit, LinearFP8, from_pretrained, is_experts

open_plainly = transformers.AutoModelForCausalLM.from_pretrained


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_state(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert_same_bits(found[key], tensor)


@pytest.mark.parametrize(
    ("architecture", "scheme", "options"),
    [
        ("llama", "nf4", {}),
        ("qwen2", "fp4", {"block_size": 128, "nested": False, "skip": ["k_proj"]}),
        ("gpt2", "nf4", {}),
        ("hrm_text", "nf4", {}),
        ("gpt2", "fp8", {"scaling": "block"}),
        ("qwen2", "int8", {}),
        ("qwen3_moe", "fp8", {"scaling": "tensor"}),
        *[(architecture, "nf4", {}) for architecture in MIXTURES],
        *[(architecture, "fp8", {"scaling": "block"}) for architecture in MIXTURES],
    ],
)
def test_loading_is_converting_and_saving_loses_nothing(
    device, tmp_path, architecture, scheme, options
):
    folder = saved(tiny_model(architecture), tmp_path / "plain", max_shard_size="300KB")
    converted = wf.torch.convert(open_plainly(folder).to(device), scheme, **options)
    loaded = from_pretrained(folder, scheme, device_map=device, **options)
    assert_same_state(loaded, converted)
    assert_same_bits(logits(loaded), logits(converted))
    assert loaded.num_parameters() == open_plainly(folder).num_parameters()
    for name, model, size in (("loaded", loaded, "100KB"), ("converted", converted, "1GB")):
        again = from_pretrained(saved(model, tmp_path / name, max_shard_size=size)).to(device)
        assert_same_state(again, loaded)
        assert_same_bits(logits(again), logits(loaded))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"bnb_4bit_use_double_quant": True}),
        ("qwen2", {"bnb_4bit_quant_type": "fp4", "llm_int8_skip_modules": ["down_proj"]}),
        ("qwen2", {"bnb_4bit_quant_storage": "bfloat16"}),
        ("gpt2", {}),
        ("mixtral", {}),
    ],
)
def test_it_opens_what_bitsandbytes_saved(device, tmp_path, architecture, options):
    theirs = with_bitsandbytes(saved(tiny_model(architecture), tmp_path / "plain"), **options)
    ours = from_pretrained(saved(theirs, tmp_path / "4", max_shard_size="40KB"), device_map=device)
    assert count(ours, Linear4bit) == sum(
        type(m).__name__ == "Linear4bit" for m in theirs.modules()
    )
    layers = [m for m in ours.modules() if isinstance(m, Linear4bit)]
    assert all(layer.quantized.packed.dtype == torch.uint8 for layer in layers)
    assert relative_error(logits(ours).cpu(), logits(theirs.train())) < 0.03


@pytest.mark.parametrize(
    ("architecture", "skip"),
    [("llama", None), ("gpt2", None), ("qwen2", "o_proj"), ("mixtral", ["lm_head", "experts"])],
)
def test_bitsandbytes_opens_what_it_saved(tmp_path, architecture, skip):
    pytest.importorskip("bitsandbytes")
    ours = wf.torch.convert(tiny_model(architecture), "nf4", skip=skip)
    theirs = open_plainly(saved(ours, tmp_path, max_shard_size="40KB"), device_map="cpu")
    assert count(ours, Linear4bit) == sum(
        type(m).__name__ == "Linear4bit" for m in theirs.modules()
    )
    assert relative_error(logits(ours), logits(theirs.train())) < 0.03


@pytest.mark.subprocess
def test_it_needs_no_bitsandbytes(tmp_path):
    theirs = with_bitsandbytes(saved(tiny_model("llama"), tmp_path / "plain"))
    saved(theirs, tmp_path / "nf4")
    torch.save((tokens(), logits(theirs.train())), tmp_path / "expected.pt")
    run_python(
        """
import sys
sys.modules["bitsandbytes"] = None  # so it can be neither found nor imported
import torch, transformers, wavefit as wf
try:
    transformers.AutoModelForCausalLM.from_pretrained("nf4")
except ImportError:
    pass
else:
    raise SystemExit("bitsandbytes is still there")
model = wf.torch.from_pretrained("nf4")
tokens, expected = torch.load("expected.pt")
assert (model(tokens).logits - expected).float().norm() < 0.03 * expected.float().norm()
model.save_pretrained("again", max_shard_size="40KB")
assert torch.equal(wf.torch.from_pretrained("again")(tokens).logits, model(tokens).logits)
""",
        cwd=tmp_path,
    )


def quantize_matrices(folder, encode, config, leave=("embed", "lm_head")):
    """Rewrites each matrix of a checkpoint, as tools do that know nothing of fused experts.

    Returns the model with the values that the new entries stand for.
    """
    file = folder / "model.safetensors"
    entries, values = {}, load_file(file)
    for key, tensor in values.items():
        if tensor.ndim == 2 and not any(part in key for part in leave):
            new, values[key] = encode(key, tensor)
            entries |= new
        else:
            entries[key] = tensor
    save_file(values, file)
    exact = open_plainly(folder, dtype=torch.float32, experts_implementation="eager")
    save_file(entries, file)
    edit_config(folder, quantization_config=config)
    return exact


def in_fp8_blocks(key, w, scale_dtype=torch.float32):
    padded = torch.nn.functional.pad(w.float(), (0, -w.shape[1] % 128, 0, -w.shape[0] % 128))
    scale = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
    exponents = scale.log2().ceil() + torch.randint(0, 4, scale.shape)  # so that they differ
    spread = exponents.exp2().kron(torch.ones(128, 128))[: w.shape[0], : w.shape[1]]
    w8 = (w / spread).to(torch.float8_e4m3fn)
    stored = exponents + 127 if scale_dtype == torch.uint8 else exponents.exp2()
    return {key: w8, f"{key}_scale_inv": stored.to(scale_dtype)}, w8.float() * spread


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}


def assert_same_weights(model, exact, limit=0.0):
    checked = 0
    for name, module in model.named_modules():
        if isinstance(module, Linear4bit | LinearFP8):
            pairs = [(module, f"{name}.weight")]
        elif is_experts(module):
            pairs = [
                (module.packed_up, f"{name}.gate_up_proj"),
                (module.packed_down, f"{name}.down_proj"),
            ]
        else:
            continue
        for layer, key in pairs:
            values = layer.dequantize(torch.float32).cpu()
            assert relative_error(values, exact.get_parameter(key)) <= limit, key
            checked += 1
    assert checked >= 6


@pytest.mark.parametrize(
    ("architecture", "scale_dtype"),
    [("deepseek_v3", torch.float32), ("qwen3_moe", torch.bfloat16), ("mixtral", torch.uint8)],
)
def test_it_opens_fp8_with_a_matrix_for_each_expert(device, tmp_path, architecture, scale_dtype):
    exact = quantize_matrices(
        saved(tiny_model(architecture), tmp_path),
        lambda key, w: in_fp8_blocks(key, w, scale_dtype),
        FP8,
        leave=("embed", "lm_head", ".gate."),
    )
    model = from_pretrained(tmp_path, device_map=device)
    assert_same_weights(model, exact)
    errors = (logits(model).cpu() - logits(exact)).norm(dim=-1) / logits(exact).norm(dim=-1)
    assert errors.median() < 0.1  # the rounding of inputs may send a token to another expert


def test_fp8_experts_whose_blocks_do_not_join_are_dequantised(tmp_path):
    plain = tiny_model("qwen3_moe", moe_intermediate_size=96)
    exact = quantize_matrices(saved(plain, tmp_path), in_fp8_blocks, FP8)
    with pytest.warns(UserWarning, match="full precision"):
        model = from_pretrained(tmp_path)
    for name in ("gate_up_proj", "down_proj"):
        key = f"model.layers.0.mlp.experts.{name}"
        assert torch.equal(model.get_parameter(key).float(), exact.get_parameter(key))


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
def test_it_opens_4_bits_with_a_matrix_for_each_expert(device, tmp_path, architecture):
    """As bitsandbytes saved them, routers too, before transformers fused its experts."""
    functional = pytest.importorskip("bitsandbytes.functional")

    def encode(key, w):
        packed, state = functional.quantize_4bit(w.float(), None, None, 64, True, "nf4")
        entries = {f"{key}.{name}": value for name, value in state.as_dict(packed=True).items()}
        entries = {name: value.clone() for name, value in entries.items()}
        return entries | {key: packed}, functional.dequantize_4bit(packed, state)

    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    exact = quantize_matrices(saved(tiny_model(architecture), tmp_path), encode, config)
    model = from_pretrained(tmp_path, device_map=device, dtype=torch.float32)
    assert_same_weights(model, exact, 1e-6)
    assert relative_error(logits(model).cpu(), logits(exact)) < 0.01


@pytest.mark.parametrize("architecture", ["qwen2", "mixtral", "qwen3_moe"])
def test_transformers_opens_the_fp8_that_it_saved(tmp_path, architecture):
    ours = wf.torch.convert(tiny_model(architecture), "fp8", scaling="block")
    assert config_of(saved(ours, tmp_path))["quant_method"] == "fp8"
    config = transformers.FineGrainedFP8Config(dequantize=True)  # its kernels need a GPU
    theirs, report = open_plainly(
        tmp_path, quantization_config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    assert_same_weights(ours, theirs, 2**-8)


def test_the_dense_experts_of_a_4_bit_checkpoint_can_be_quantised(tmp_path):
    model = wf.torch.convert(tiny_model("mixtral"), "nf4", skip=["lm_head", "experts", "q_proj"])
    assert config_of(saved(model, tmp_path / "a"))["quant_method"] == "bitsandbytes"
    loaded = from_pretrained(tmp_path / "a", "nf4")
    wf.torch.convert_experts(model.model.layers[0].mlp.experts)
    assert_same_state(loaded, model)
    assert config_of(saved(model, tmp_path / "b"))["quant_method"] == "wavefit"


@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
def test_tied_layers_are_saved_once_and_reopen_with_their_values(tmp_path, scheme):
    model = wf.torch.convert(tiny_model("zamba", torch.float32), scheme)
    again = from_pretrained(saved(model, tmp_path))
    names = [name for name, _ in model.named_modules() if name.endswith("q_proj")]
    first, second = map(again.get_submodule, names)
    assert first.weight is second.weight
    assert_same_bits(first.weight.detach(), model.get_submodule(names[0]).dequantize())


@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
def test_a_renaming_does_not_part_a_weight_from_its_scales(tmp_path, scheme):
    file = saved(tiny_model("qwen2"), tmp_path / "plain") / "model.safetensors"
    save_file({k.replace("o_proj", "out"): x for k, x in load_file(file).items()}, file)
    mapping = {"attn.out.weight": "attn.o_proj.weight"}
    model = wf.torch.convert(open_plainly(file.parent, key_mapping=mapping), scheme)
    assert_same_state(from_pretrained(saved(model, tmp_path / scheme), key_mapping=mapping), model)


def test_version_1_of_our_own_format_still_opens():
    folder = ROOT / "tests/data/experts_v1"
    assert config_of(folder)["format_version"] == 1
    model = from_pretrained(folder)
    expected = load_file(folder / "expected.safetensors")
    experts = model.model.layers[0].mlp.experts
    for name in ("packed_up", "packed_down"):
        values = getattr(experts, name).dequantize(torch.float32)
        assert relative_error(values[:, ::8], expected[name]) < 1e-6
    assert relative_error(logits(model), expected["logits"]) < 0.02
    with pytest.raises(ValueError, match=r"use wf\.torch\.from_pretrained"):
        open_plainly(folder)


def test_options_reach_transformers(tmp_path):
    plain = tiny_model("qwen3_moe")
    plain.generation_config.max_new_tokens = 3
    model = from_pretrained(
        saved(plain, tmp_path, variant="small"),
        "nf4",
        skip=["experts", "lm_head"],
        variant="small",
        dtype=torch.float16,
        device_map="auto",
        attn_implementation="eager",
        experts_implementation="wavefit",
        rms_norm_eps=0.25,
    )
    config = model.config
    assert (config._attn_implementation, config._experts_implementation) == ("eager", "wavefit")
    assert (model.dtype, config.rms_norm_eps) == (torch.float16, 0.25)
    assert model.name_or_path == str(tmp_path)
    assert model.generate(tokens(model.device)).shape == (2, 12)


def test_a_device_map_is_sized_by_the_quantised_model(tmp_path):
    plain = tiny_model("qwen2", num_hidden_layers=8)
    room = {"cpu": math.ceil(plain.get_memory_footprint() * 0.4)}
    model = from_pretrained(saved(plain, tmp_path / "a"), "nf4", device_map="auto", max_memory=room)
    from_pretrained(saved(model, tmp_path / "b"), device_map="auto", max_memory=room)
    with pytest.raises(ValueError, match="there is no offload_folder"):
        from_pretrained(tmp_path / "a", "fp8", device_map="auto", max_memory=room)


def test_another_head_is_new_and_dense(tmp_path):
    saved(tiny_model("llama"), tmp_path)
    classifier = transformers.AutoModelForSequenceClassification
    model = from_pretrained(tmp_path, "nf4", model_class=classifier, num_labels=3)
    assert type(model.score) is torch.nn.Linear
    assert logits(model).shape == (2, 3)
    body = from_pretrained(saved(model, tmp_path / "4"), model_class=transformers.AutoModel)
    assert_same_state(body, model.model)


def test_a_plain_checkpoint_stays_plain(tmp_path):
    plain = tiny_model("llama")
    model = from_pretrained(saved(plain, tmp_path))
    assert_same_state(model, plain)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(("architecture", "scheme"), [("llama", "nf4"), ("qwen3_moe", "fp8")])
def test_it_generates_after_copies_and_with_a_compiled_static_cache(
    device, tmp_path, architecture, scheme
):
    torch.compiler.reset()
    model = from_pretrained(saved(tiny_model(architecture), tmp_path), scheme).to(device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(tokens(device), **options)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for same in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(same.generate(tokens(device), **options).sequences, expected.sequences)

    compiling = transformers.CompileConfig(fullgraph=True)
    if device == "cpu":
        compiling = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        compiling._compile_all_devices = True
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = model.generate(
        tokens(device), cache_implementation="static", compile_config=compiling, **options
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    # The first compiled step. Rounding may lead later ones to other tokens.
    same_token = found.sequences[:, 9] == expected.sequences[:, 9]
    assert relative_error(found.logits[1][same_token], expected.logits[1][same_token]) < 0.15
