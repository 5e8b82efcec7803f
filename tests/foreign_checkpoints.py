"""Writes checkpoints as other quantisers do, with no code of the library's.

A writer takes a module's name and its weight's shape. It gives random entries, and their values.
"""

import json
import re
import zlib
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import transformers
from packed_weights import random_plain
from safetensors.torch import load_file, save_file
from tiny_models import edit_config, saved, tiny_model

QUANTIZED = re.compile(r"(.*(?:_proj|\.w\d))\.weight")
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def as_words(fields, bits):
    """Along the last axis, lowest bits first."""
    runs = fields.numpy().astype(np.uint32).reshape(len(fields), -1, 32 // bits)
    shifted = runs << np.arange(0, 32, bits, dtype=np.uint32)
    return torch.from_numpy(shifted.sum(-1, dtype=np.uint32).view(np.int32))


def as_pairs(codes):
    return codes[..., ::2] + 16 * codes[..., 1::2]


def integers(name, shape, bits, group, zeros, orders=None):
    """`orders` is "shared" if gate and up have one act-order, and "own" if each has its own."""
    plain = random_plain(
        shape, code=f"int{bits}", group=group, zeros=zeros, scale=torch.float16, exponent=-4
    )
    g_idx = torch.arange(shape[1]) // plain.group
    if orders:
        owner = name if orders == "own" else re.sub("gate_proj|w1|w3", "up_proj", name)
        generator = torch.Generator().manual_seed(zlib.crc32(owner.encode()))
        plain.order = torch.randperm(shape[1], generator=generator)
        g_idx[plain.order] = g_idx.clone()
    return plain, g_idx.int()


def gptq(name, shape, bits=4, group=128, sym=True, version=1, orders=None, bias=False):
    plain, g_idx = integers(name, shape, bits, group, not sym, orders)
    zeros = torch.full(plain.scales.shape, 2 ** (bits - 1)) if sym else plain.zeros
    ones = as_words(torch.ones(1, 32 // bits), bits) * (version == 1)
    entries = {
        "qweight": as_words(plain.codes, bits).T,
        "qzeros": as_words(zeros.T, bits) - ones,
        "scales": plain.scales.T,
        "g_idx": g_idx,
    }
    return entries | ({"bias": torch.zeros(shape[0]).half()} if bias else {}), plain.values()


def awq(name, shape, group=64):
    plain, _ = integers(name, shape, 4, group, True)
    outputs = torch.arange(shape[0]).view(-1, 8)[:, AWQ_ORDER].flatten()
    qweight, qzeros = (as_words(x[outputs].T, 4) for x in (plain.codes, plain.zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": plain.scales.T}, plain.values()


def ct_integers(name, shape, bits=4, group=128, sym=True, orders=None):
    plain, g_idx = integers(name, shape, bits, group, not sym, orders)
    entries = {
        "weight_packed": as_words(plain.codes, bits),
        "weight_scale": plain.scales,
        "weight_shape": torch.tensor(shape),
    }
    if not sym:
        entries["weight_zero_point"] = as_words(plain.zeros.T, bits).T
    return entries | ({"weight_g_idx": g_idx} if orders else {}), plain.values()


def mxfp4(name, shape, codes="weight_packed"):
    plain = random_plain(shape, code="mxfp4", exponent=-4)
    return {codes: as_pairs(plain.codes), "weight_scale": plain.scales}, plain.values()


def nvfp4(name, shape, divides=True):
    """Every matrix has a global scale of its own."""
    plain, scale = random_plain(shape, code="nvfp4"), (torch.rand(()) + 0.5) / 4096
    if divides:
        divisor = 3000 + 3000 * torch.rand(1)
        scale = 1 / divisor
        entries = {"weight_global_scale": divisor, "input_global_scale": torch.rand(1)}
    else:
        entries = {"weight_scale_2": scale, "input_scale": torch.rand(())}
    plain.global_scale = scale.expand(shape[0])
    entries["weight_packed" if divides else "weight"] = as_pairs(plain.codes)
    return entries | {"weight_scale": plain.scales}, plain.values()


def eight_bit(name, shape, scales="tensor", dtype=torch.float8_e4m3fn, **others):
    n, k = shape
    sizes = {"tensor": (), "one": (1,), "vector": (n,), "row": (n, 1)}
    scale = (torch.rand(sizes.get(scales, (-(-n // 128), -(-k // 128)))) + 0.5).bfloat16() / 512
    w8 = (torch.randn(shape) * 30).clamp(-127, 127).to(dtype)
    factors = scale.reshape(-1, 1)
    if scales == "block":
        factors = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    entries = {"weight": w8, "weight_scale": scale} | {x: y.clone() for x, y in others.items()}
    return entries, w8.double() * factors.double()


def by_name(**writers):
    """The first whose word is in the module's name. None leaves it dense."""

    def write(name, shape):
        writer = next(writer for word, writer in writers.items() if word in name)
        return writer and writer(name, shape)

    return write


def gptq_config(**fields):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True} | fields


def ct_group(kind, inputs=None, **weights):
    usual = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    group = {"targets": ["Linear"], "format": kind, "weights": usual | weights}
    return group | {"input_activations": inputs}


def ct_config(*groups, **fields):
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ["lm_head"],
    } | fields


def quark_config(inputs=None, **weight):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
        "exclude": ["lm_head"],
        "export": {"weight_format": "real_quantized", "pack_method": "reorder"},
    }


@dataclass
class Variant:
    architecture: str
    writer: object
    config: dict
    side_file: str | None = None
    """If it is given, `config` goes there, and config.json says nothing."""
    sizes: dict = field(default_factory=dict)

    def write(self, folder, shards=1):
        """Gives a dense model, in fp32, with the same weights."""
        if self.architecture == "qwen3_moe":
            self.sizes = {"num_experts": 3} | self.sizes
        model = tiny_model(self.architecture, tie_word_embeddings=False, **self.sizes)
        file = saved(model, folder) / "model.safetensors"
        dense, stored = load_file(file), {}
        for key, x in list(dense.items()):
            entries, dense[key] = self._entries(key, x) or ({key: x}, x)
            stored |= {name: each.contiguous() for name, each in entries.items()}
        save_file({key: x.float().contiguous() for key, x in dense.items()}, file)
        exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for parameter in exact.parameters():  # or it would map the file that is replaced
            parameter.data = parameter.data.clone()
        file.unlink()
        write_tensors(stored, folder, shards)
        if self.side_file:
            (folder / self.side_file).write_text(json.dumps(self.config))
        else:
            edit_config(folder, quantization_config=self.config)
        return exact

    def _entries(self, key, x):
        if self.architecture == "gpt_oss":
            if not key.endswith("_proj"):
                return None
            entries, values = mxfp4(key, x.mT.shape)
            blocks = entries["weight_packed"].unflatten(-1, (-1, 16))
            return {f"{key}_blocks": blocks, f"{key}_scales": entries["weight_scale"]}, values.mT
        match = QUANTIZED.fullmatch(key)
        written = match and self.writer(match[1], tuple(x.shape))
        return written and ({f"{match[1]}.{k}": y for k, y in written[0].items()}, written[1])


def write_tensors(tensors, folder, shards):
    """A weight's entries lie in different shards."""
    if shards == 1:
        return save_file(tensors, folder / "model.safetensors")
    files = {key: f"model-{i % shards}.safetensors" for i, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: x for key, x in tensors.items() if files[key] == file}, folder / file)
    return (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def read_tensors(folder):
    return {k: x for file in folder.glob("model*.safetensors") for k, x in load_file(file).items()}


PACKED = "pack-quantized"
CT_NVFP4 = ct_group(f"nvfp4-{PACKED}", type="float", strategy="tensor_group", group_size=16)
CT_MXFP4 = ct_group(f"mxfp4-{PACKED}", type="float", group_size=32)
BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
ct_fp8 = partial(ct_group, "float-quantized", inputs=BY_TOKEN, num_bits=8, type="float")
CT_BLOCKS = {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
QUARK_ROWS = {"qscheme": "per_channel", "ch_axis": 0}
int8 = partial(eight_bit, dtype=torch.int8)


def modelopt_blocks(name, shape):
    entries, values = eight_bit(name, shape, "block")
    return entries | {"weight_scale": entries["weight_scale"][:, None, :, None].float()}, values


def quark_int8(name, shape):
    return int8(name, shape, "vector", weight_zero_point=torch.zeros(shape[0], dtype=torch.int8))


def modelopt_config(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | fields


ROUNDED = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "data_type": "int"}
STATIC = {"input_scale": torch.tensor(0.03)}
modelopt_nvfp4 = partial(nvfp4, divides=False)

WEIGHT_ONLY = {
    "gptq by row": Variant("qwen2", partial(gptq, group=None), gptq_config(group_size=-1)),
    "gptq v2 8-bit experts": Variant(
        "mixtral",
        partial(gptq, bits=8, sym=False, version=2),
        gptq_config(bits=8, sym=False, checkpoint_format="gptq_v2"),
    ),
    "gptq short group": Variant(
        "mistral",
        partial(gptq, sym=False),
        gptq_config(sym=False),
        sizes={"intermediate_size": 200},
    ),
    **{
        f"gptq experts, {orders} orders": Variant(
            "qwen3_moe",
            partial(gptq, group=32, sym=False, orders=orders),
            gptq_config(group_size=32, sym=False, desc_act=True),
        )
        for orders in ("shared", "own")
    },
    "gptq dynamic": Variant(
        "qwen2",
        by_name(o_proj=None, mlp=partial(gptq, bits=8, group=32, sym=False), proj=gptq),
        gptq_config(
            dynamic={r"-:.*\.o_proj": {}, "+:.*mlp": {"bits": 8, "group_size": 32, "sym": False}}
        ),
    ),
    "gptq side file": Variant(
        "mistral",
        partial(gptq, bias=True),
        {"bits": 4, "group_size": 128, "desc_act": False},
        "quantize_config.json",
    ),
    "auto-round gptq": Variant(
        "qwen2",
        by_name(k_proj=partial(gptq, bits=8, group=64), proj=partial(gptq, group=64)),
        ROUNDED | {"sym": True, "extra_config": {"model.layers.0.self_attn.k_proj": {"bits": 8}}},
    ),
    **{
        f"auto-round {packing}": Variant(
            "qwen2",
            partial(gptq, group=64, sym=False, version=version),
            ROUNDED | {"sym": False, field: packing},
        )
        for field, packing, version in [
            ("packing_format", "auto_round", 2),
            ("packing_format", "auto_round:gptqmodel", 2),
            ("packing_format", "auto_round:gptq", 1),
            ("backend", "auto_round:exllamav2", 2),
            ("backend", "auto_round:gptq:exllamav2", 1),
        ]
    },
    "gptq that passes for symmetric": Variant("qwen2", partial(gptq, sym=False), gptq_config()),
    "ct experts, one asymmetric and in act-order": Variant(
        "mixtral",
        by_name(
            **{"1.w2": partial(ct_integers, sym=False, orders="own")},
            **{"": ct_integers},
        ),
        ct_config(
            ct_group(PACKED, group_size=128),
            ct_group(PACKED, group_size=128, symmetric=False, actorder="group"),
        ),
    ),
    "auto-round awq": Variant("qwen2", awq, ROUNDED | {"packing_format": "auto_round:auto_awq"}),
    "awq side file, experts": Variant(
        "mixtral",
        awq,
        {"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True},
        "quant_config.json",
    ),
    "ct 8-bit by row": Variant(
        "qwen2",
        partial(ct_integers, bits=8, group=None, sym=False),
        ct_config(ct_group(PACKED, num_bits=8, strategy="channel", symmetric=False)),
    ),
    "ct act-order experts": Variant(
        "mixtral",
        partial(ct_integers, group=64, orders="own"),
        ct_config(ct_group(PACKED, group_size=64, actorder="group")),
    ),
    "ct nvfp4 experts": Variant("qwen3_moe", nvfp4, ct_config(CT_NVFP4)),
    "ct mxfp4 experts": Variant("mixtral", mxfp4, ct_config(CT_MXFP4)),
    "gpt-oss": Variant("gpt_oss", None, {"quant_method": "mxfp4"}),
    "modelopt side file, experts": Variant(
        "qwen3_moe",
        modelopt_nvfp4,
        {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}},
        "hf_quant_config.json",
    ),
    "quark mxfp4 experts": Variant(
        "qwen3_moe",
        by_name(experts=partial(mxfp4, codes="weight"), proj=None),
        quark_config(dtype="fp4", qscheme="per_group", group_size=32, scale_format="e8m0"),
    ),
    **{
        f"ct int8 weights by {scales}": Variant(
            "qwen3_moe",
            partial(int8, scales=scales),
            ct_config(ct_group(kind, **CT_BLOCKS | {"strategy": strategy})),
            sizes={"moe_intermediate_size": 192},
        )
        for kind, scales, strategy in [
            ("int-quantized", "row", "channel"),
            ("naive-quantized", "one", "tensor"),
            ("int-quantized", "block", "block"),
        ]
    },
    "ct fp8 weights, some for 8-bit inputs": Variant(
        "qwen2",
        partial(eight_bit, scales="row"),
        ct_config(ct_fp8(strategy="channel"), ct_fp8(inputs=None, strategy="channel")),
    ),
    "modelopt fp8 weights": Variant("qwen2", eight_bit, modelopt_config("FP8")),
    "modelopt blocks": Variant("qwen2", modelopt_blocks, modelopt_config("FP8_PB_WO")),
    "modelopt int8": Variant("qwen2", partial(int8, scales="vector"), modelopt_config("W8A16")),
    "quark int8 weights": Variant("mixtral", quark_int8, quark_config(dtype="int8", **QUARK_ROWS)),
    "quark fp8 weights": Variant(
        "qwen2", eight_bit, quark_config(dtype="fp8_e4m3", qscheme="per_tensor")
    ),
}
BFLOAT16_INPUTS = {
    "ct fp8 weights, experts": Variant(
        "qwen3_moe",
        partial(eight_bit, scales="block"),
        ct_config(ct_fp8(inputs=None, **CT_BLOCKS)),
        sizes={"moe_intermediate_size": 192},
    ),
}
ROUNDING_INPUTS = {
    "modelopt by row": Variant(
        "qwen2", partial(eight_bit, scales="vector"), modelopt_config("FP8_PER_CHANNEL_PER_TOKEN")
    ),
    "quark int8": Variant(
        "qwen2", quark_int8, quark_config({"dtype": "int8"}, dtype="int8", **QUARK_ROWS)
    ),
    "ct mixed": Variant(
        "qwen3_moe",
        by_name(down=nvfp4, experts=ct_integers, proj=partial(eight_bit, scales="row")),
        ct_config(CT_NVFP4, ct_group(PACKED, group_size=128), ct_fp8(strategy="channel")),
    ),
    **{
        f"ct fp8 experts of {size}": Variant(
            "qwen3_moe",
            partial(eight_bit, scales="block"),
            ct_config(ct_fp8(strategy="block", block_structure=[128, 128])),
            sizes={"moe_intermediate_size": size},
        )
        for size in (192, 256)
    },
    "ct int8, asymmetric inputs": Variant(
        "mixtral",
        partial(
            eight_bit,
            scales="row",
            dtype=torch.int8,
            input_scale=torch.tensor([1e-3]),
            input_zero_point=torch.tensor([-9], dtype=torch.int8),
        ),
        ct_config(ct_group("int-quantized", BY_TOKEN, num_bits=8, strategy="channel")),
    ),
    "modelopt mixed": Variant(
        "qwen2",
        by_name(mlp=modelopt_nvfp4, proj=partial(eight_bit, k_scale=torch.ones(()), **STATIC)),
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4", "group_size": 16},
                "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
            },
        },
    ),
    "quark by row": Variant(
        "qwen3_moe",
        partial(eight_bit, scales="vector"),
        quark_config({"dtype": "fp8_e4m3"}, dtype="fp8_e4m3", **QUARK_ROWS),
    ),
    "fp8 static experts": Variant(
        "mixtral",
        partial(eight_bit, **STATIC),
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    ),
}
VARIANTS = WEIGHT_ONLY | BFLOAT16_INPUTS | ROUNDING_INPUTS


def tolerance(name):
    """Of the logits of a model in fp32."""
    return 1e-4 if name in WEIGHT_ONLY else 0.01 if name in BFLOAT16_INPUTS else 0.2
