"""Random models of real architectures, small enough for any machine."""

import copy
import json

import pytest
import torch
import transformers

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
_ROUTED = _SIZES | {"num_experts_per_tok": 2}
_ARCHITECTURES = {
    "llama": _SIZES | {"num_hidden_layers": 2, "tie_word_embeddings": True},
    "qwen2": _SIZES,  # has biases
    **dict.fromkeys(["mistral", "olmo2", "phi3"], _SIZES),
    **dict.fromkeys(["qwen3", "gemma2", "gemma3_text"], _SIZES | {"head_dim": 48}),
    "gpt2": {
        "vocab_size": 96,
        "n_embd": 128,
        "n_layer": 1,
        "n_head": 2,
        "n_positions": 64,
        **_NO_DROPOUT,
    },
    "hrm_text": _SIZES | {"head_dim": 64, "H_cycles": 1, "L_cycles": 1},  # stores q, k, v as one
    "bloom": {"vocab_size": 96, "hidden_size": 128, "n_layer": 1, "n_head": 2},
    "falcon": {
        "vocab_size": 96,
        "hidden_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "falcon_mamba": {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1},
    "rwkv": {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "rescale_every": 1},
    # Two of its layers share an attention block.
    "zamba": _SIZES | {"num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1},
    "mixtral": _ROUTED | {"num_local_experts": 4},
    "granitemoe": _ROUTED | {"num_local_experts": 4},
    "granitemoeshared": _ROUTED | {"num_local_experts": 4, "shared_intermediate_size": 128},
    "phimoe": _ROUTED | {"num_local_experts": 4},
    "olmoe": _ROUTED | {"num_experts": 4},
    "qwen2_moe": _ROUTED
    | {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
    "llama4_text": _ROUTED | {"num_local_experts": 4, "head_dim": 64, "intermediate_size_mlp": 256},
    "jetmoe": {k: v for k, v in _ROUTED.items() if k != "num_attention_heads"}
    | {"num_local_experts": 4, "kv_channels": 32},
    "dbrx": {
        "vocab_size": 96,
        "d_model": 128,
        "n_layers": 2,
        "n_heads": 2,
        "attn_config": {"kv_n_heads": 1, "clip_qkv": 8, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 192, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "qwen3_moe": _ROUTED | {"num_experts": 12, "moe_intermediate_size": 128, "head_dim": 64},
    "gpt_oss": _ROUTED | {"num_local_experts": 4, "intermediate_size": 192, "head_dim": 64},
    "deepseek_v3": _ROUTED
    | {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 128,
        "q_lora_rank": 128,
        "kv_lora_rank": 64,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
    },
}
MIXTURES = ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"]


def tiny_config(architecture, **changes):
    fields = copy.deepcopy(_ARCHITECTURES[architecture]) | changes
    return transformers.AutoConfig.for_model(architecture, **fields)


def tiny_model(architecture, dtype=torch.bfloat16, **changes):
    config = tiny_config(architecture, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which would hide a lost one
            torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def tokens(device="cpu"):
    return torch.randint(2, 96, (2, 9), generator=torch.Generator().manual_seed(1)).to(device)


@torch.no_grad()
def logits(model):
    return model(tokens(model.device)).logits


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def with_tokenizer(folder):
    letters = {chr(code): code - 32 for code in range(33, 127)} | {"<end>": 0, "Ġ": 95}
    transformers.GPT2Tokenizer(
        vocab=letters, merges=[], unk_token="<end>", bos_token="<end>", eos_token="<end>"
    ).save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_bitsandbytes(folder, **options):
    pytest.importorskip("bitsandbytes")
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"} | options
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
