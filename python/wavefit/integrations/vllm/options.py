"""The "wavefit" object of vLLM's `--additional-config`."""

from dataclasses import fields
from typing import Any, NamedTuple

from wavefit.torch.nn.recipe import Recipe

_RECIPE = [each.name for each in fields(Recipe) if each.name not in ("compute_dtype", "trainable")]
_NAMES = [*_RECIPE, "skip"]


class Options(NamedTuple):
    """`recipe` is None if no option was given."""

    recipe: Recipe | None = None
    skip: tuple[str, ...] = ()

    @classmethod
    def parse(cls, given: Any) -> "Options":
        """They are those of `from_pretrained`."""
        if not isinstance(given, dict):
            raise ValueError(f"wavefit's options are {given!r}, but must be an object")
        if unknown := sorted(given.keys() - set(_NAMES)):
            raise ValueError(f"wavefit has no option {unknown[0]!r}; it has {', '.join(_NAMES)}")
        if not given:
            return cls()
        choices: dict[str, Any] = {"scheme": "nf4"} | given
        skip = choices.pop("skip", [])
        skip = [skip] if isinstance(skip, str) else skip
        if not isinstance(skip, list) or not all(isinstance(name, str) for name in skip):
            raise ValueError(f"skip is {skip!r}, but must be a module's name or a list of them")
        if not isinstance(choices.get("nested", True), bool):
            raise ValueError(f"nested is {choices['nested']!r}, but must be true or false")
        choices.setdefault("scaling", "block" if choices["scheme"] == "fp8" else "row")
        return cls(Recipe(**choices), tuple(skip))
