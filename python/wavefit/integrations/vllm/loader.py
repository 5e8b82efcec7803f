"""Loads a model whose layers are wavefit's."""

import contextlib
import functools
import hashlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from wavefit._devices import init
from wavefit.formats.native import METHOD
from wavefit.integrations.transformers.files import Source
from wavefit.integrations.vllm.checkpoint import CutError, Reader
from wavefit.integrations.vllm.methods import Method, refuse_reload
from wavefit.integrations.vllm.options import Options
from wavefit.integrations.vllm.recorder import Recorder, Region


@functools.cache
def install() -> None:
    """A quantisation method cannot name a loader, so this one takes the default's place."""
    register_model_loader("auto")(WavefitLoader)


class WavefitLoader(DefaultModelLoader):  # type: ignore[misc]
    """For any other model, such as a dense draft model, it is vLLM's own."""

    _is_ours = False

    def load_weights(self, model: Any, model_config: Any) -> None:
        layers = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(getattr(layer, "quant_method", None), Method)
        }
        if any(layer.quant_method.built for layer in layers.values()):
            refuse_reload()
        self._is_ours = bool(layers) or model_config.quantization == METHOD
        if self._is_ours:
            self._load(model, layers, model_config, get_current_vllm_config())
        else:
            super().load_weights(model, model_config)

    def _load(self, model: Any, layers: dict[str, Any], model_config: Any, config: Any) -> None:
        options = Options.parse(config.additional_config.get(METHOD, {}))
        hub = {
            "revision": model_config.revision,
            "token": model_config.hf_token,
            "cache_dir": self.load_config.download_dir,
        }
        device = torch.empty(0, device=config.device_config.device).device  # with its index
        init(device)  # before vLLM measures the free memory, or captures a graph
        with contextlib.ExitStack() as stack:
            reader = Reader(Source(model_config.model, hub), options, stack)
            _check_cache(reader, config.cache_config.cache_dtype)
            parameters = [x for each in layers.values() for x in _weights(each)]
            with (recorder := Recorder(parameters, reader.values)):
                entries = reader.stream(recorder, model_config.dtype, _expert_names(model))
                loaded = model.load_weights(entries)
            _build(layers, reader, recorder, device)
        if self.enable_weights_track is not False:
            self.track_weights_loading(model, loaded)
        # vLLM keeps compiled graphs under a hash of its config, which knows nothing of formats.
        built = [getattr(each.quant_method, "built", None) for each in layers.values()]
        digest = hashlib.sha256(repr([each and each.layout for each in built]).encode())
        config.additional_config.setdefault("wavefit_layouts", []).append(digest.hexdigest())

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        """For wavefit's models, only a reload asks for these."""
        if self._is_ours:
            refuse_reload()
        weights: Iterator[tuple[str, Tensor]] = super().get_all_weights(model_config, model)
        return weights

    def on_sleep(self, level: int) -> None:
        if self._is_ours and level > 1:
            refuse_reload()


def _weights(layer: Any) -> list[Tensor]:
    return [getattr(layer, name) for name in layer.quant_method.WEIGHTS]


def _expert_names(model: nn.Module) -> list[str | None]:
    layer = next((each for each in model.modules() if isinstance(each, RoutedExperts)), None)
    usual = "gate_proj", "up_proj", "down_proj"
    return [getattr(layer, f"ckpt_{name}_name", name) for name in usual]


def _check_cache(reader: Reader, cache_dtype: str) -> None:
    has_scales = any(key.endswith((".k_scale", ".kv_scale")) for key in reader.tensors)
    if has_scales and cache_dtype not in ("auto", "float16", "bfloat16"):
        raise ValueError(
            f"--kv-cache-dtype is {cache_dtype}, but wavefit does not apply the checkpoint's "
            "scales for the KV cache"
        )


def _build(
    layers: dict[str, Any], reader: Reader, recorder: Recorder, device: torch.device
) -> None:
    if lost := recorder.rearranged & reader.skipped:
        raise ValueError(f"{min(lost)!r} cannot be skipped, since vLLM rearranges it")
    if rearranged := recorder.rearranged & reader.formats.keys():
        warnings.warn(
            f"vLLM rearranges {len(rearranged)} quantised weights, such as {min(rearranged)}, so "
            "they are loaded in full precision",
            stacklevel=1,
        )
    pieces = {
        name: [recorder.pieces(x, name) for x in _weights(layer)] for name, layer in layers.items()
    }
    regions = [x for own in pieces.values() for row in own for x in row if isinstance(x, Region)]
    for name, layer in layers.items():
        try:
            layer.quant_method.build(layer, reader, pieces.pop(name), device)
        except CutError as error:
            is_experts = isinstance(layer, RoutedExperts)
            ranks = (layer.moe_config if is_experts else layer).tp_size
            sizes = " or ".join(map(str, reader.fitting_ranks(regions, ranks)))
            other = ", or --enable-expert-parallel" if is_experts else ""
            raise ValueError(f"{error}. Use --tensor-parallel-size {sizes}{other}") from None
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
