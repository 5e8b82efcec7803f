"""LoRA on quantised experts does what PEFT does on dense ones with the same values."""

import copy

import pytest
import torch
from tiny_models import logits, saved, tiny_model, tokens

from support import assert_same_bits, relative_error
from wavefit.torch import convert, for_inference, from_pretrained
from wavefit.torch.nn.experts import quantized_experts

peft = pytest.importorskip("peft")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
ARCHITECTURES = ["qwen3_moe", "gpt_oss", "llama4_text"]


def adapted(model, targets=BOTH, **options):
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, **options)
    model = peft.get_peft_model(model, config)
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.copy_(torch.randn(parameter.shape) * 0.1)
    return model.eval()


def twins(architecture, device="cpu", dtype=torch.float32, scheme="nf4"):
    quantized = convert(tiny_model(architecture, dtype).to(device), scheme)
    dense = copy.deepcopy(quantized)
    dense.dequantize()
    return quantized, dense


def gradients(model):
    inputs = tokens(model.device)
    model(inputs, labels=inputs).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.float16, 0.01)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_trains(device, architecture, dtype, limit):
    model, dense = map(adapted, twins(architecture, device, dtype))
    assert relative_error(logits(model), logits(dense)) < limit
    found, expected = gradients(model), gradients(dense)
    assert found.keys() == expected.keys()
    assert len(found) == 4
    for name, gradient in expected.items():
        assert relative_error(found[name], gradient) < limit
    with model.disable_adapter():
        assert relative_error(logits(model), logits(dense)) > 10 * limit


def test_it_trains_with_checkpointing():
    base = twins("qwen3_moe", scheme="int4")[0]
    expected = gradients(adapted(copy.deepcopy(base)).train())
    found = gradients(adapted(peft.prepare_model_for_kbit_training(base)).train())
    assert all(relative_error(found[name], right) < 1e-5 for name, right in expected.items())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_adapters_move_between_dense_and_quantised_experts(tmp_path, architecture):
    bases = twins(architecture)
    for source, target in (bases, bases[::-1]):
        model = adapted(copy.deepcopy(source))
        folder, own = saved(model, tmp_path / "adapter"), copy.deepcopy(target)
        own.load_adapter(folder)
        for each in (own, peft.PeftModel.from_pretrained(copy.deepcopy(target), folder)):
            assert relative_error(logits(each), logits(model)) < 1e-4


@pytest.mark.parametrize("targets", [BOTH, BOTH[1:]])
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "dbrx"])
def test_it_merges(tmp_path, architecture, targets):
    model = adapted(twins(architecture)[0], targets)
    expected, before = logits(model), copy.deepcopy(model.state_dict())
    model.merge_adapter()
    assert relative_error(logits(model), expected) < 1e-4
    model.unmerge_adapter()
    assert model.state_dict().keys() == before.keys()
    assert_same_bits(logits(model), expected)
    merged = model.merge_and_unload()
    assert not quantized_experts(merged)
    for each in (merged, from_pretrained(saved(merged, tmp_path))):
        assert relative_error(logits(each), expected) < 1e-4


def test_target_modules_alone_leave_the_experts_out(tmp_path):
    base = twins("qwen3_moe")[0]
    # PEFT would refuse dropout on the experts.
    config = peft.LoraConfig(
        target_modules=["q_proj", "down_proj"], lora_dropout=0.1, init_lora_weights=False
    )
    with pytest.warns(UserWarning, match="only if target_parameters names"):
        model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    model.peft_config["default"].target_parameters = BOTH  # as release 0.1.0 could save it
    again = peft.PeftModel.from_pretrained(base, saved(model, tmp_path))
    assert again.state_dict().keys() == model.state_dict().keys()
    assert_same_bits(logits(again), logits(model))


def test_an_adapter_on_more_than_the_experts_is_loaded_whole(tmp_path, recwarn):
    base, dense = twins("qwen3_moe")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(dense, config).eval()
    assert any("experts.lora_A" in key for key in model.state_dict())
    own = copy.deepcopy(base)
    own.load_adapter(saved(model, tmp_path))
    for each in (own, peft.PeftModel.from_pretrained(base, tmp_path)):
        assert relative_error(logits(each), logits(model)) < 1e-4
    assert not [each for each in recwarn if "unexpected" in str(each.message)]


def test_two_adapters_add_up():
    models = [adapted(base) for base in twins("qwen3_moe")]
    for model in models:
        torch.manual_seed(2)
        config = peft.LoraConfig(target_modules=[], target_parameters=BOTH, init_lora_weights=False)
        model.add_adapter("second", config)
        model.base_model.set_adapter(["default", "second"])
    assert relative_error(*map(logits, models)) < 1e-4


def test_generate_keeps_the_adapter(device):
    model, prompt = adapted(twins("qwen3_moe", device)[0]), tokens(device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options).logits
    found = for_inference(model).generate(prompt, **options).logits
    assert relative_error(torch.stack(found), torch.stack(expected)) < 1e-3
