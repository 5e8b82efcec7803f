"""Runs one engine: generate.py FOLDER SETTINGS RESULT. The last two are JSON, and a file for it."""

import json
import sys
from pathlib import Path

PROMPTS = [[5, 17, 33, 8, 41, 2, 60], [9, 3, 27]]
NEW_TOKENS = 6
SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 2**22,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


class Probe:
    """Its methods run in each worker."""

    def quantized_bytes(self):
        methods = (getattr(x, "quant_method", None) for x in self.get_model().modules())
        weights = [w for x in methods if getattr(x, "built", None) for w in x.built.weights]
        return sum(x.nbytes for w in weights for x in getattr(w, "tensors", {}).values())

    def graphs(self):
        from vllm.compilation.counter import compilation_counter

        return compilation_counter.num_piecewise_graphs_seen

    def refusals(self):
        import torch
        from vllm.model_executor.model_loader.base_loader import get_bound_model_loader

        model = self.get_model()
        update = [
            (f"model.layers.0.self_attn.{x}_proj.weight", torch.ones(128, 128)) for x in "qkv"
        ]
        messages = []
        for change in (
            lambda: get_bound_model_loader(model).on_sleep(2),
            lambda: model.load_weights(update),
            self.reload_weights,
            lambda: self.reload_weights(weights_iterator=iter(update)),
        ):
            try:
                change()
                messages.append("accepted")
            except NotImplementedError as error:
                messages.append(str(error))
        return messages


def main(folder, settings, result):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    settings = {"quantization": "wavefit"} | SMALL | json.loads(settings)
    adapter, probes = settings.pop("adapter", None), settings.pop("probes", [])
    engine = LLM(
        folder, skip_tokenizer_init=True, worker_extension_cls="generate.Probe", **settings
    )
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, detokenize=False, logprobs=0)
    requests = engine.generate(
        [{"prompt_token_ids": prompt} for prompt in PROMPTS],
        greedy,
        lora_request=adapter and LoRARequest("adapter", 1, adapter),
    )
    answers = [request.outputs[0] for request in requests]
    found = {
        "tokens": [list(each.token_ids) for each in answers],
        "logprobs": [
            [step[token].logprob for token, step in zip(x.token_ids, x.logprobs, strict=True)]
            for x in answers
        ],
        "bytes": engine.collective_rpc("quantized_bytes"),
        **{name: engine.collective_rpc(name)[0] for name in probes},
        "is_active": "wavefit.torch" in sys.modules,
    }
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
