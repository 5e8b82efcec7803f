"""Makes transformers' `generate` decode from captured graphs."""

from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def for_inference(model: Model) -> Model:
    """Puts a transformers decoder in eval mode, makes its `generate` quicker, and returns it.

    On a GPU each token after the first is one replay of a graph. Llama, Mistral, Qwen2 and Qwen3
    also get fused layers, on the CPU too. `model` may wrap the decoder, as PEFT's models do.

    Calls that a graph cannot serve, such as beam search, run as before, and the logger "wavefit"
    says why at the level INFO. No weight changes its value. Graphs are captured on first use, and
    again after the model changes. Calling this again frees them and their caches.
    """
    from transformers import GenerationMixin, PreTrainedModel

    from wavefit.integrations.inference.decoder import attach

    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin):
            attach(module)
            return model.eval()
    raise TypeError(
        f"model is a {type(model).__name__}, but must be a transformers model that can generate"
    )
