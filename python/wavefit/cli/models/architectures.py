"""The sizes of public models, as their config.json files give them."""

from typing import Any

_NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
)

_SIZES = {
    "SmolLM2-135M": (576, 1536, 9, 3, 64, 49152),
    "SmolLM2-360M": (960, 2560, 15, 5, 64, 49152),
    "Pythia-160M": (768, 3072, 12, 12, 64, 50304),
    "Qwen2.5-0.5B": (896, 4864, 14, 2, 64, 151936),
    "Qwen3-0.6B": (1024, 3072, 16, 8, 128, 151936),
    "Gemma-3-1B": (1152, 6912, 4, 1, 256, 262144),
    "TinyLlama-1.1B": (2048, 5632, 32, 4, 64, 32000),
    "Llama-3.2-1B": (2048, 8192, 32, 8, 64, 128256),
    "Qwen2.5-1.5B": (1536, 8960, 12, 2, 128, 151936),
    "Gemma-2-2B": (2304, 9216, 8, 4, 256, 256000),
    "Llama-3.2-3B": (3072, 8192, 24, 8, 128, 128256),
    "Qwen3-4B": (2560, 9728, 32, 8, 128, 151936),
    "Llama-2-7B": (4096, 11008, 32, 32, 128, 32000),
    "Qwen2.5-7B": (3584, 18944, 28, 4, 128, 152064),
    "Llama-3.1-8B": (4096, 14336, 32, 8, 128, 128256),
    "Phi-4": (5120, 17920, 40, 10, 128, 100352),
    "Gemma-3-27B": (5376, 21504, 32, 16, 128, 262208),
    "Qwen3-32B": (5120, 25600, 64, 8, 128, 151936),
    "Llama-3.1-70B": (8192, 28672, 64, 8, 128, 128256),
    "Qwen2.5-72B": (8192, 29568, 64, 8, 128, 152064),
    "Llama-3.1-405B": (16384, 53248, 128, 8, 128, 128256),
    "OLMoE-1B-7B": (2048, 1024, 16, 16, 128, 50304, 64, 8, 1024),
    "gpt-oss-20b": (2880, 2880, 64, 8, 64, 201088, 32, 4, 2880),
    "Qwen3-30B-A3B": (2048, 6144, 32, 4, 128, 151936, 128, 8, 768),
    "Mixtral-8x7B": (4096, 14336, 32, 8, 128, 32000, 8, 2, 14336),
    "Qwen3-235B-A22B": (4096, 12288, 64, 4, 128, 151936, 128, 8, 1536),
}

_LATENT_ATTENTION = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}

CONFIGS: dict[str, dict[str, Any]] = {
    name: dict(zip(_NAMES, sizes, strict=False)) for name, sizes in _SIZES.items()
} | {
    "DeepSeek-V2": {
        **dict(zip(_NAMES, (5120, 12288, 128, 128, 128, 102400, 160, 6, 1536), strict=True)),
        **_LATENT_ATTENTION,
        "v_head_dim": 128,
        "q_lora_rank": 1536,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
    }
}
