"""transformers' checkpoints, and PEFT. Neither package is imported until it is needed."""

import os
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from wavefit.torch._when_imported import when_imported


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    scheme: str | None = None,
    *,
    model_class: Any = None,
    skip: str | Iterable[str] | None = None,
    block_size: int = 64,
    nested: bool = True,
    compute_dtype: torch.dtype | None = None,
    scaling: str | None = None,
    **options: Any,
) -> Any:
    """A transformers model whose quantised layers are wavefit's.

    The checkpoint may be plain, bitsandbytes 4-bit, block-scaled FP8, or from `save_pretrained`.
    `scheme` quantises a plain one while it loads, a layer at a time, with the options of `convert`;
    here `scaling` is "block" by default for "fp8". Of a quantised checkpoint it quantises only
    experts that are still dense. `model_class` is a model's class or an auto class, and by default
    the one that the checkpoint names. `options`, such as `dtype` and `device_map`, are those of
    transformers' `from_pretrained`.
    """
    from wavefit.torch._hub_load import load

    recipe = {
        "scheme": scheme,
        "block_size": block_size,
        "nested": nested,
        "compute_dtype": compute_dtype,
        "scaling": scaling or ("block" if scheme == "fp8" else "row"),
    }
    return load(os.fspath(name_or_folder), model_class, recipe, skip, options)


def save_pretrained(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """`model.save_pretrained`, also for a model whose layers were replaced by hand.

    It writes bitsandbytes' format or transformers' FP8 one if that can hold the model, and
    otherwise wavefit's own.
    """
    if not hasattr(model, "save_pretrained"):
        raise TypeError(f"model is a {type(model).__name__}, but must be a transformers model")
    announce(model)
    model.save_pretrained(folder, **options)


def announce(model: nn.Module) -> None:
    """Tells transformers that a model of theirs has wavefit's layers. Others are left alone."""
    if "transformers.core_model_loading" not in sys.modules:  # which came with version 5
        return
    from transformers import PreTrainedModel

    if isinstance(model, PreTrainedModel):
        from wavefit.torch._hub_quantizer import attach

        attach(model)


def _extend_lora(module: ModuleType) -> None:
    dispatch_default = module.dispatch_default

    def dispatch(target: nn.Module, *args: Any, **options: Any) -> Any:
        from wavefit.torch._lora import lora_layer

        layer = lora_layer(target, *args, **options)
        return dispatch_default(target, *args, **options) if layer is None else layer

    # PEFT's one public hook is on a config, so a plain LoraConfig would go without it.
    vars(module)["dispatch_default"] = dispatch


def install() -> None:
    when_imported("peft.tuners.lora.model", _extend_lora)
