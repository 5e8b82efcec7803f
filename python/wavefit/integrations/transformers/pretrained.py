"""Opens and saves transformers models."""

import os
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    scheme: str | None = None,
    *,
    model_class: Any = None,
    skip: str | Iterable[str] | None = None,
    quantize_head: bool = False,
    block_size: int = 64,
    nested: bool = True,
    compute_dtype: torch.dtype | None = None,
    scaling: str | None = None,
    group_size: int | None = None,
    **options: Any,
) -> Any:
    """A transformers model whose quantised layers are wavefit's.

    The checkpoint may be plain, or in any of the formats that docs/formats.md lists.
    `scheme` quantises a plain one while it loads, a layer at a time, with the options of `convert`;
    here `scaling` is "block" by default for "fp8". Of a quantised checkpoint it quantises only
    experts that are still dense. `model_class` is a model's class or an auto class, and by default
    the one that the checkpoint names. `options`, such as `dtype` and `device_map`, are those of
    transformers' `from_pretrained`.
    """
    from wavefit.integrations.transformers.load import load

    choices = {
        "skip": skip,
        "quantize_head": quantize_head,
        "block_size": block_size,
        "nested": nested,
        "compute_dtype": compute_dtype,
        "scaling": scaling,
        "group_size": group_size,
    }
    return load(os.fspath(name_or_folder), model_class, scheme, choices, options)


def save_pretrained(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """`model.save_pretrained`, which then leaves `folder` whole even for a model that is all dense.

    It writes the format that the model was read from, or else the most widely read one that can
    hold the model.
    """
    if not hasattr(model, "save_pretrained"):
        raise TypeError(f"model is a {type(model).__name__}, but must be a transformers model")
    announce(model)
    model.save_pretrained(folder, **options)


def announce(model: nn.Module, has_new_dense_layers: bool = False) -> None:
    """Tells the transformers models in `model` which of their layers are wavefit's now."""
    if "transformers.core_model_loading" not in sys.modules:  # which came with version 5
        return
    from transformers import PreTrainedModel

    if isinstance(model, PreTrainedModel):
        from wavefit.integrations.transformers.quantizer import attach, restore_conv1d

        if has_new_dense_layers:
            restore_conv1d(model)
        attach(model)
    else:
        for child in model.children():
            announce(child, has_new_dense_layers)
