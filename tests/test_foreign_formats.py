"""Checkpoints of other quantisers. WAVEFIT_TEST_CHECKPOINTS may name a folder of more samples."""

import copy
import json
import os
import pickle
import re
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from foreign_checkpoints import (
    CT_MXFP4,
    PACKED,
    ROUNDED,
    ROUNDING_INPUTS,
    VARIANTS,
    Variant,
    by_name,
    ct_config,
    ct_fp8,
    ct_group,
    ct_integers,
    gptq,
    gptq_config,
    modelopt_config,
    mxfp4,
    quark_config,
    read_tensors,
    tolerance,
)
from safetensors.torch import load_file, save_file
from tiny_models import edit_config, logits, saved, tiny_model, tokens

import wavefit as wf
from support import ROOT, assert_same_bits, relative_error
from wavefit.formats.foreign import Foreign
from wavefit.torch import LinearFP8, LinearPacked, QuantizedWeight, from_pretrained
from wavefit.torch.nn.shards import Part

pytestmark = pytest.mark.filterwarnings("error::UserWarning:wavefit", "error:.*full precision")

SAMPLES = Path(os.environ.get("WAVEFIT_TEST_CHECKPOINTS", ROOT / "tests/data/quantizers"))
Q = "model.layers.0.self_attn.q_proj"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for key, x in expected.items():
        assert (found[key].dtype, found[key].shape) == (x.dtype, x.shape), key
        assert_same_bits(found[key], x)


def assert_same_weights(model, exact):
    dense = copy.deepcopy(model).cpu().dequantize(torch.float32).state_dict()
    for key, x in exact.state_dict().items():
        assert torch.allclose(dense[key].float(), x, rtol=2e-7, atol=0), key


@pytest.mark.parametrize("name", sorted(x.name for x in SAMPLES.iterdir() if x.is_dir()))
def test_a_sample_of_the_formats_own_tool(device, tmp_path, name):
    folder, expected = SAMPLES / name, load_file(SAMPLES / name / "expected.safetensors")
    model = from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    with torch.no_grad():
        found = model(expected["input_ids"].to(device)).logits.cpu()
    rounds_inputs = any(isinstance(module, LinearFP8) for module in model.modules())
    assert relative_error(found, expected["logits"]) < (0.2 if rounds_inputs else 0.03)
    saved(from_pretrained(folder, device_map=device), tmp_path)
    assert_same_tensors(read_tensors(tmp_path), read_tensors(folder))
    assert config_of(tmp_path) == config_of(folder)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_opens_and_is_saved_with_the_same_bits(device, tmp_path, name):
    variant, folder = VARIANTS[name], tmp_path / "theirs"
    exact = variant.write(folder, shards=3)
    model, report = from_pretrained(folder, device_map=device, output_loading_info=True)
    assert not any(report.values())
    stored = read_tensors(folder)
    quantized = sum(w.numel() for w in model.parameters() if isinstance(w, QuantizedWeight))
    dense = sum(
        x.numel() for key, x in stored.items() if key in exact.state_dict() and x.itemsize > 1
    )
    assert quantized > 0.95 * (exact.num_parameters() - dense)
    assert_same_weights(model, exact)
    # In fp32, so that rounding cannot change which experts are chosen.
    error = relative_error(logits(torch.nn.Module.float(copy.deepcopy(model))).cpu(), logits(exact))
    assert error < tolerance(name)
    assert (error > 0.01) == (name in ROUNDING_INPUTS)

    ours = saved(pickle.loads(pickle.dumps(model)), tmp_path / "ours", max_shard_size="100KB")
    assert_same_tensors(read_tensors(ours), stored)
    assert variant.side_file or json.dumps(config_of(ours)) == json.dumps(variant.config)
    assert_same_bits(logits(from_pretrained(ours, device_map=device)), logits(model))


@pytest.mark.parametrize("name", ["gptq by row", "modelopt side file, experts"])
def test_the_side_file_that_is_saved_is_enough(tmp_path, name):
    VARIANTS[name].write(tmp_path / "theirs")
    model = from_pretrained(tmp_path / "theirs")
    edit_config(saved(model, tmp_path / "ours"), quantization_config=None)
    assert_same_bits(logits(from_pretrained(tmp_path / "ours")), logits(model))


@pytest.mark.parametrize(
    ("name", "exclusions"),
    [
        ("gptq experts, own orders", "dynamic"),
        ("auto-round gptq", "extra_config"),
        ("awq side file, experts", "modules_to_not_convert"),
        ("ct nvfp4 experts", "ignore"),
        ("ct 8-bit by row", "ignore"),
        ("modelopt mixed", "ignore"),
        ("quark by row", "exclude"),
        ("fp8 static experts", "ignored_layers"),
        ("gpt-oss", None),
        ("ct fp8 weights, experts", "ignore"),
        ("quark int8 weights", "exclude"),
    ],
)
def test_lora_trains_and_merges_and_the_format_stays(device, tmp_path, name, exclusions):
    VARIANTS[name].write(tmp_path / "theirs")
    model = from_pretrained(tmp_path / "theirs", dtype=torch.float32, device_map=device)
    method = model.config.quantization_config.to_dict()["quant_method"]
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 5e-3)
    losses = []
    for _ in range(3):
        loss = model(tokens(device), labels=tokens(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[2] < losses[0] - 0.05
    before, merged = logits(model), model.merge_and_unload()
    assert relative_error(logits(merged), before) < tolerance(name)
    config = config_of(saved(merged, tmp_path / "ours"))
    assert config["quant_method"] == method
    assert exclusions is None or Q in json.dumps(config[exclusions]).replace("\\", "")
    assert_same_bits(logits(from_pretrained(tmp_path / "ours", device_map=device)), logits(merged))


@pytest.mark.parametrize(
    "name", ["gptq experts, own orders", "ct fp8 experts of 192", "ct fp8 weights, experts"]
)
def test_a_layer_that_the_format_lacks_makes_it_wavefits_own(tmp_path, name):
    VARIANTS[name].write(tmp_path / "theirs")
    model = from_pretrained(tmp_path / "theirs")
    assert model.model.layers[0].mlp.experts.packed_up.parts == 2
    wf.torch.convert(model, "nf4", quantize_head=True, skip="layers")
    assert config_of(saved(model, tmp_path / "ours"))["quant_method"] == "wavefit"
    assert_same_bits(logits(from_pretrained(tmp_path / "ours")), logits(model))


def test_fp8_weights_with_wide_inputs_are_not_kept_dense_for_the_backward_pass(device, tmp_path):
    exact = VARIANTS["ct fp8 weights, experts"].write(tmp_path).to(device)
    model = from_pretrained(tmp_path, dtype=torch.float32, device_map=device)
    x, sizes = torch.randn(1, 3, 128, device=device).requires_grad_(), []

    def note(saved):
        sizes.append(saved.numel())
        return saved

    for path in (Q, "model.layers.0.mlp"):
        ours, (expected,) = (
            model.get_submodule(path),
            torch.autograd.grad(exact.get_submodule(path)(x).sum(), x),
        )
        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            eager = ours(x)
        for y in (eager, torch.compile(ours, fullgraph=True, backend="aot_eager")(x)):
            assert relative_error(torch.autograd.grad(y.sum(), x)[0], expected) < 0.01
    assert max(sizes) < 128 * 128


def test_experts_in_halves_have_gradients_and_compile(device, tmp_path):
    exact = VARIANTS["gptq experts, own orders"].write(tmp_path).to(device)
    model = from_pretrained(tmp_path, dtype=torch.float32, device_map=device)
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, exact))
    indices = torch.tensor([[0, 2], [2, 3], [3, 3], [2, 0], [0, 3]], device=device)  # 3 is skipped
    x, weights = torch.randn(5, 128, device=device).requires_grad_(), torch.rand(5, 2).to(device)
    expected = theirs(x, indices % 3, weights * (indices < 3))
    for layer in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        found = layer(x, indices, weights)
        assert relative_error(found, expected) < 1e-5
        grads = [torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in (found, expected)]
        assert relative_error(*grads) < 1e-5


def test_experts_in_halves_are_sharded_whole(tmp_path):
    VARIANTS["ct act-order experts"].write(tmp_path)
    up = from_pretrained(tmp_path).model.layers[0].mlp.experts.packed_up
    assert torch.equal(up.shard(Part(0, (1, 3), 1)).dequantize(), up.dequantize()[1:])


@pytest.mark.parametrize(
    ("usual", "odd", "config"),
    [
        (gptq, partial(gptq, bits=8), gptq_config(dynamic={".*1.w3": {"bits": 8}})),
        (gptq, partial(gptq, group=32), gptq_config(dynamic={".*1.w3": {"group_size": 32}})),
        (gptq, None, gptq_config(dynamic={"-:.*1.w3": {}})),
        (mxfp4, ct_integers, ct_config(CT_MXFP4, ct_group(PACKED, group_size=128))),
    ],
)
def test_experts_of_unlike_formats_are_dequantised_with_a_warning(tmp_path, usual, odd, config):
    writer = by_name(**{"1.w3": odd, "": usual})
    exact = Variant("mixtral", writer, config).write(tmp_path / "theirs")
    with pytest.warns(UserWarning, match="loaded in full precision"):
        model = from_pretrained(tmp_path / "theirs", dtype=torch.float32)
    assert_same_weights(model, exact)
    assert_same_bits(logits(from_pretrained(saved(model, tmp_path / "ours"))), logits(model))
    excluded = json.dumps(config_of(tmp_path / "ours")).replace("\\", "")
    dense = [x for x in read_tensors(tmp_path / "ours") if re.search(r"experts.*\.weight$", x)]
    assert len(dense) == 12
    assert all(key.removesuffix(".weight") in excluded for key in dense if "1.w3" not in key)


def test_rounded_experts_have_one_group_size_and_a_pattern_of_their_own(tmp_path):
    """transformers reads compressed-tensors' experts only so."""
    dense = saved(tiny_model("qwen3_moe", num_experts=2, moe_intermediate_size=192), tmp_path / "a")
    loaded, converted = from_pretrained(dense, "int4"), from_pretrained(dense)
    wf.torch.convert(converted, "int4")
    assert_same_bits(logits(loaded), logits(converted))
    linear, experts = config_of(saved(converted, tmp_path / "b"))["config_groups"].values()
    assert linear["targets"] == ["Linear"]
    assert (experts["targets"], experts["weights"]["group_size"]) == (
        [r"re:.*\.experts\.\d+\."],
        64,
    )


def test_a_symmetric_files_zero_points_are_not_trusted(tmp_path):
    exact = Variant("qwen2", partial(gptq, version=2), gptq_config()).write(tmp_path)
    assert_same_weights(from_pretrained(tmp_path), exact)


@pytest.mark.parametrize("name", [None, "mistral-4bit"])
def test_autogptqs_name_for_the_file_is_found(tmp_path, name):
    config = gptq_config(model_file_base_name=name)
    exact = Variant("mistral", gptq, config, "quantize_config.json").write(tmp_path)
    file = tmp_path / "model.safetensors"
    file.rename(file.with_stem(name or "gptq_model-4bit-128g"))
    assert_same_weights(from_pretrained(tmp_path), exact)


def test_only_a_shuffled_g_idx_makes_act_order(tmp_path):
    Variant("qwen2", gptq, gptq_config(desc_act=True)).write(tmp_path)
    layer = from_pretrained(tmp_path).get_submodule(Q)
    assert type(layer) is LinearPacked
    assert layer.quantized.unpack().order is None


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return saved(tiny_model("qwen2"), tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        *[(gptq_config(bits=bits), f"GPTQ {bits!r}-bit") for bits in (2, 3, "4", None)],
        *[(gptq_config(format=x), f"GPTQ {x}") for x in ("marlin", "bitblas", "gptq_p")],
        (gptq_config(is_marlin_format=True), "GPTQ marlin"),
        (gptq_config(group_size=16), "GPTQ group_size=16"),
        (gptq_config(pack_dtype="int16"), "GPTQ pack_dtype=int16"),
        (gptq_config(dynamic={".*": {"bits": 3}}), "GPTQ 3-bit"),
        (ROUNDED | {"data_type": "mx_fp"}, "AutoRound mx_fp"),
        (ROUNDED | {"extra_config": {"lm_head": {"bits": 2}}}, "GPTQ 2-bit"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ gemv"),
        (ROUNDED | {"extra_config": {"lm_head": {"data_type": "nv_fp"}}}, "AutoRound nv_fp"),
        (ROUNDED | {"packing_format": "auto_round:fake"}, "AutoRound auto_round:fake"),
        (ROUNDED | {"rotation_config": {"block_size": 32}}, "GPTQ with rotation_config"),
        (gptq_config(rotation="hadamard"), "GPTQ with rotation"),
        (modelopt_config("FP8_PB_WO", group_size=64), "ModelOpt FP8_PB_WO group_size=64"),
        ({"quant_method": "awq", "bits": 8}, "AWQ 8-bit"),
        (ct_config(CT_MXFP4, transform_config={"a": 1}), "compressed-tensors with transforms"),
        (
            ct_config(CT_MXFP4, sparsity_config={"format": "sparse-24-bitmask"}),
            "compressed-tensors sparse-24-bitmask",
        ),
        (ct_config(ct_group("marlin-24")), "compressed-tensors marlin-24"),
        (ct_config(ct_group(PACKED, num_bits=3)), f"compressed-tensors {PACKED} 3-bit"),
        (ct_config(ct_fp8(group_size=32)), "compressed-tensors float-quantized per-group"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt W4A8_AWQ"),
        (quark_config(dtype="int4", qscheme="per_group"), "Quark int4 per_group"),
        (quark_config(dtype="mx") | {"export": {}}, "Quark weight_format=None"),
        (quark_config() | {"global_quant_config": {"weight": [{}]}}, "Quark with two-stage scales"),
    ],
)
def test_what_cannot_run_is_refused_by_name(plain, fields, name):
    edit_config(plain, quantization_config=fields)
    with pytest.raises(ValueError, match=re.escape(f"is in the {name} format; wavefit reads")):
        from_pretrained(plain)


def damaged(folder, name, changes):
    VARIANTS[name].write(folder)
    tensors = read_tensors(folder)
    for key, change in changes.items():
        tensors[key] = change(tensors[key]).contiguous() if callable(change) else change
    save_file({k: x for k, x in tensors.items() if x is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "key", "variant"),
    [
        ("auto-round awq", "model.layers.0.mlp.act.scales", "AWQ with scaled activations"),
        ("modelopt mixed", f"{Q}.pre_quant_scale", "ModelOpt with pre_quant_scale"),
    ],
)
def test_what_only_the_keys_show_is_refused_first(tmp_path, monkeypatch, name, key, variant):
    damaged(tmp_path, name, {key: torch.ones(128)})
    monkeypatch.delattr(Foreign, "read")
    with pytest.raises(ValueError, match=f"is in the {variant} format"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "entry", "change", "message"),
    [
        ("gptq by row", "scales", None, f"'{Q}.scales' is missing"),
        ("gptq by row", "qweight", None, f"'{Q}.qweight' is missing"),
        ("gptq by row", "qweight", lambda x: x[1:], "has shape [15, 128], but must have [16, 128]"),
        ("gptq by row", "qweight", lambda x: x.long(), "is I64, but must be I32"),
        ("gptq by row", "scales", lambda x: x.repeat(2, 1), "has 2 groups of K = 128"),
        ("gptq by row", "g_idx", lambda x: x + 1, "must put 128 columns in each group"),
        ("gptq by row", "smooth_scale", torch.ones(128), "smooth_scale' is no entry of GPTQ"),
        ("gptq side file", "bias", lambda x: x + 1, "is not zero, but the config gives its layer"),
        ("auto-round awq", "qzeros", lambda x: x[:1], "has shape [1, 16], but must have [2, 16]"),
        ("ct 8-bit by row", "weight_zero_point", None, "weight_zero_point' is missing"),
        ("ct 8-bit by row", "weight_shape", lambda x: x * 2, "weight_packed' has shape"),
        ("ct nvfp4 experts", "weight_global_scale", None, "weight_global_scale' is missing"),
        ("ct nvfp4 experts", "weight_global_scale", lambda x: x * 0, f"{Q}.weight: global_scale"),
        ("quark by row", "weight_scale", None, f"'{Q}.weight_scale' is missing"),
        ("quark by row", "weight", lambda x: x.bfloat16(), "is BF16, but must be F8_E4M3"),
    ],
)
def test_a_damaged_entry_is_named(tmp_path, name, entry, change, message):
    damaged(tmp_path, name, {f"{Q}.{entry}": change})
    with pytest.raises(ValueError, match=re.escape(message)):
        from_pretrained(tmp_path)
