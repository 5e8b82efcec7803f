"""gpt-oss's MXFP4, in which only the experts are quantised, and stay stacked."""

from typing import Any, Self

from torch import Tensor

from wavefit._packed import PackedWeight
from wavefit._packed_format import FP4_GROUPS, Parts
from wavefit._plain_weight import PlainWeight
from wavefit.formats.base import Model, Notes, Tensors, Weight
from wavefit.formats.entries import Entries
from wavefit.formats.foreign import Foreign

_GROUP = FP4_GROUPS["mxfp4"]


class GptOss(Foreign):
    description = "gpt-oss's MXFP4"
    MARKS = ("_blocks", "_scales")
    EXCLUSIONS = "modules_to_not_convert"

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        return cls("mxfp4", fields=fields) if fields.get("quant_method") == "mxfp4" else None

    @classmethod
    def write_config(cls, model: Model) -> dict[str, Any] | None:
        for q, _, _ in model.weights:
            if not isinstance(q, PackedWeight) or q._format.label != "mxfp4 uint8":
                return None
            if model.architecture != "gpt_oss" or len(q.shape) != 3 or q.shape[2] % _GROUP:
                return None
        return {"quant_method": "mxfp4", cls.EXCLUSIONS: model.dense_layers + model.dense_experts}

    def stem(self, key: str) -> str | None:
        return key if key.endswith("_proj") else None

    def key_of(self, entry: str) -> str:
        key = entry.removesuffix("_blocks").removesuffix("_scales")
        return self.stem(key) or entry

    def decode(self, entries: Entries) -> Weight:
        experts, n, groups, _ = entries.shape("_blocks", 4)
        blocks = entries.read("_blocks", ["U8"], (experts, n, groups, _GROUP // 2))
        parts = Parts(blocks.flatten(2), entries.read("_scales", ["U8"], (experts, n, groups)))
        return Weight(PlainWeight.of(parts, "mxfp4", k=groups * _GROUP))

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        codes, scales, *_ = weight.quantized.parts
        return {"_blocks": codes.unflatten(2, (-1, _GROUP // 2)), "_scales": scales}

    def dequantize(self, tensors: Tensors, key: str) -> Tensor:
        """As [E, K, N], which is how the dense experts are held."""
        return super().dequantize(tensors, key).mT.contiguous()
