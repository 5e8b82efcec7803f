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

    def refusal(self, method, *arguments):
        try:
            getattr(self, method)(*arguments)
        except NotImplementedError as error:
            return str(error)


def main(folder, settings, result):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    settings = {"quantization": "wavefit"} | SMALL | json.loads(settings)
    adapter, calls = settings.pop("adapter", None), settings.pop("calls", [])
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
        "refusals": [engine.collective_rpc("refusal", args=tuple(call))[0] for call in calls],
        "is_active": "wavefit.torch" in sys.modules,
    }
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
