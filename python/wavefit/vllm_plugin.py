"""The entry point that gives vLLM `--quantization wavefit`.

Every vLLM process imports this. It imports the rest only once that method is chosen.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

_METHOD = "wavefit"


def register() -> None:
    register_quantization_config(_METHOD)(WavefitConfig)


class WavefitConfig(QuantizationConfig):  # type: ignore[misc]
    """It knows no format. The loader reads that from the checkpoint, as `from_pretrained` does."""

    def __init__(self) -> None:
        super().__init__()
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker gets its config by pickle, before it chooses a loader."""
        from wavefit.integrations.vllm import loader

        self.__dict__.update(state)
        loader.install()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WavefitConfig":
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != _METHOD:
            return None
        # Or some models would expect the format's entries, and the KV cache would take its type.
        configs: list[Any] = [hf_config, getattr(hf_config, "text_config", None)]
        for config in configs:
            if getattr(config, "quantization_config", None) is not None:
                config.quantization_config = {"quant_method": _METHOD}
        return _METHOD

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from wavefit.integrations.vllm.methods import method_for

        return method_for(layer, prefix)

    def get_name(self) -> str:
        return _METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
