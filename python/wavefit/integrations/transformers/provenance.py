"""What a model remembers of another quantiser's checkpoint, so as to be saved in its format."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from wavefit.formats.base import Notes
from wavefit.formats.foreign import Foreign


@dataclass
class Provenance:
    """Weights are keyed by their names in the dense model."""

    format: Foreign
    spare: dict[str, Tensor]
    """The entries that the model does not use, by their keys in the checkpoint."""
    modules: dict[str, list[str]]
    """For each weight that was quantised, its modules in the checkpoint: one for each matrix."""
    notes: dict[str, list[Notes]] = field(default_factory=dict)
    layouts: dict[str, Hashable] = field(default_factory=dict)

    def config(self, layers: dict[str, Any]) -> dict[str, Any] | None:
        """None if any of the quantised `layers` is no longer in the format that it was read in."""
        if any(self.layouts.get(name) != layout_of(layer) for name, layer in layers.items()):
            return None
        dense = [x for name, modules in self.modules.items() if name not in layers for x in modules]
        return self.format.config_without(dense) if dense else self.format.fields


def layout_of(layer: Any) -> Hashable:
    stored = layer.stored
    # An 8-bit weight's own layout changes when it moves to gfx942.
    details = stored.layout if stored.scale is None else (stored.scheme, stored.scale.shape)
    inputs = getattr(layer, "activation_scale", None) is None, getattr(layer, "round_inputs", True)
    return stored.shape, details, inputs


def provenance_of(model: Any) -> Provenance | None:
    found: Provenance | None = vars(model).get("_wavefit_provenance")
    return found
