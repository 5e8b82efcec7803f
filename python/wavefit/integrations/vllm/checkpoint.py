"""Shows a checkpoint to vLLM as a dense one, and reads the parts that a rank turns out to need."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from wavefit._plain_weight import PlainWeight
from wavefit._weight4bit import Weight4bit
from wavefit.formats.base import Format, Weight
from wavefit.formats.matrices import unstack
from wavefit.formats.packed import values_of
from wavefit.formats.registry import Checkpoint, read_config, read_side_files
from wavefit.integrations.transformers.files import Safetensors, Source
from wavefit.integrations.vllm.options import Options
from wavefit.integrations.vllm.recorder import Recorder, Region
from wavefit.torch.nn.recipe import Recipe
from wavefit.torch.nn.shards import cut, cut_multiple

_OWN_EXPERTS = re.compile(r"(.*)\.packed_(?:up|down)\.weight")
# Their dense experts stay stacked, as [E, K, N].
_TRANSPOSED_EXPERTS = ("gpt_oss", "llama4", "llama4_text")
_CONV1D = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")  # which GPT-2 has as [K, N]


class CutError(ValueError):
    """A format cannot be cut where a region starts or ends."""


class Reader:
    """`linear_recipe` and `experts_recipe` are for dense weights, or None to leave them so."""

    def __init__(self, source: Source, options: Options, stack: contextlib.ExitStack) -> None:
        name, config = source.name, source.read_json("config.json")
        declared = read_config(config, name)
        self.tensors = Safetensors(source, None, stack, "mmap")
        if type(declared) is Format:
            declared = read_side_files(self.tensors, source.read_optional_json, name)
        self._checkpoint = Checkpoint(declared, self.tensors)
        self._checkpoint.check_keys(name)
        declared.check(self.tensors)
        self._keys = sorted(self._checkpoint.keys())
        self.formats = {key: form for key in self._keys if (form := self._format_of(key))}
        if declared.scheme is not None and not self.formats:
            raise ValueError(
                f"config.json of {name} says {declared.scheme}, but no weight is quantised"
            )
        if options.recipe is not None and declared.scheme not in (None, options.recipe.scheme):
            scheme = options.recipe.scheme
            raise ValueError(f"scheme is {scheme!r}, but {name} is already in {declared.scheme}")
        self.linear_recipe = None if self.formats else options.recipe or Recipe("nf4")
        self.experts_recipe = options.recipe or self.linear_recipe
        self.skipped = {key for pattern in options.skip for key in self._matches(pattern)}
        self._model_type = config.get("model_type")
        # The pieces of one weight are read one after another.
        self.read = functools.lru_cache(1)(self._read)
        self._matrices = functools.lru_cache(1)(self._unstack)

    def stream(
        self, recorder: Recorder, dtype: torch.dtype, expert_names: Sequence[str | None]
    ) -> Iterator[tuple[str, Tensor]]:
        """A dense checkpoint's entries. `expert_names` are the model's for gate, up and down.

        Skipped weights get placeholders too, so that their pieces can be told from the others.
        """
        # Only the model knows which biases it has.
        others = [x for x in self._keys if x not in self.formats and not x.endswith("bias")]
        spare = self._checkpoint.declared.spare(self.tensors, others)
        for key in self._keys:
            if key in self.formats:
                x = recorder.placeholder(key, self.formats[key].shape(self.tensors, key), dtype)
                yield from self._as_dense(key, x, expert_names)
            elif key not in spare:
                x = self.tensors[key]
                is_skipped = key in self.skipped and x.ndim in (2, 3)
                yield key, recorder.placeholder(key, x.shape, x.dtype) if is_skipped else x

    def values(self, key: str) -> Tensor:
        return values_of(self.read(key)) if key in self.formats else self.tensors[key]

    def matrix(self, region: Region) -> Weight:
        """The whole of the one that it lies in."""
        return self._matrices(region.key)[region.matrix]

    def dense(self, region: Region) -> Tensor:
        weight = self.matrix(region)
        return region.of(values_of(weight) if region.key in self.formats else weight.quantized)

    def part(self, region: Region) -> Weight:
        """With act-order, a cut along K takes the columns that `columns` gives."""
        if region.key not in self.formats:
            return Weight(self.dense(region))
        if region.is_transposed:  # it expects [K, N], and a square weight would pass unseen
            raise ValueError(f"vLLM's model transposes {region.key!r}, which is quantised")
        weight = self.matrix(region)
        for axis, indices in enumerate((region.rows, region.columns)):
            length, multiple = weight.quantized.shape[axis], cut_multiple(weight, axis)
            if indices.start % multiple or indices.stop % length % multiple:
                raise CutError(
                    f"{region.key!r} has {length} {('rows', 'columns')[axis]}, which its format "
                    f"lets be cut only at multiples of {multiple}, but a rank takes {len(indices)}"
                )
            weight = cut(weight, axis, indices)
        return weight

    def whole_experts(self, regions: Sequence[Region], shape: Sequence[int]) -> Weight | None:
        """If they are a run of a stack with nested scales, which a cut by matrices would lose."""
        key, start, count = regions[0].key, regions[0].matrix, shape[0]
        run = [Region(key, start + i, range(shape[1]), range(shape[2])) for i in range(count)]
        if list(regions) != run:
            return None
        q = self.read(key).quantized
        if not (isinstance(q, Weight4bit) and q.nested and q.shape[1:] == tuple(shape[1:])):
            return None
        return cut(Weight(q), 0, range(start, start + count))

    def columns(self, region: Region) -> Tensor | None:
        """Those that its part has, if act-order makes them other than its own."""
        q = self.matrix(region).quantized
        if not isinstance(q, PlainWeight) or len(region.columns) == q.shape[1]:
            return None
        order: Tensor | None = q.parts.order
        return None if order is None else order[region.columns.start : region.columns.stop]

    def rounds_inputs(self, regions: Iterable[Region]) -> bool:
        declared = self._checkpoint.declared
        return all(declared.rounds_inputs(self.tensors, region.key) for region in regions)

    def fitting_ranks(self, regions: Iterable[Region], ranks: int) -> list[int]:
        """Those divisors of `ranks` among which every weight could be cut."""
        alike = {re.sub(r"\d+", "", x.key): x for x in regions if x.key in self.formats}
        counts = [count for count in range(2, ranks) if ranks % count == 0]
        for region in alike.values():
            weight = self.matrix(region)
            for axis, indices in enumerate((region.rows, region.columns)):
                if len(indices) < (length := weight.quantized.shape[axis]):
                    total, multiple = min(length, len(indices) * ranks), cut_multiple(weight, axis)
                    counts = [count for count in counts if total % (count * multiple) == 0]
        return [1, *counts]

    def _format_of(self, key: str) -> Format | None:
        """A buffer of integers is no weight."""
        is_weight = key.endswith(".weight") or self._checkpoint.companions(key)
        return self._checkpoint.format_of(key) if is_weight else None

    def _matches(self, pattern: str) -> list[str]:
        keys = [key for key in self._keys if f".{pattern}." in f".{key}"]
        if not keys:
            raise ValueError(f"skip has {pattern!r}, but the checkpoint has no module of that name")
        if quantized := self.formats.keys() & keys:
            raise ValueError(f"skip has {pattern!r}, but {min(quantized)!r} is already quantised")
        return keys

    def _read(self, key: str) -> Weight:
        return self.formats[key].read(self.tensors, key)

    def _unstack(self, key: str) -> list[Weight]:
        if key not in self.formats:
            dense = self.tensors[key]
            return [Weight(matrix) for matrix in dense.view(-1, *dense.shape[-2:])]
        weight = self.read(key)
        shape = weight.quantized.shape
        return [weight] if len(shape) == 2 else unstack(weight, shape[0])

    def _as_dense(
        self, key: str, x: Tensor, expert_names: Sequence[str | None]
    ) -> Iterator[tuple[str, Tensor]]:
        """With the names and the axes that the weight would have in a dense checkpoint."""
        own = _OWN_EXPERTS.fullmatch(key)
        if x.ndim == 3 and self._model_type in _TRANSPOSED_EXPERTS:
            usual = key.replace("packed_up.weight", "gate_up_proj")
            yield usual.replace("packed_down.weight", "down_proj"), x.mT
        elif own:
            down = f"{own[1]}.packed_down.weight"
            count = self.formats[down].shape(self.tensors, down)[0]
            names = list(filter(None, expert_names[2:] if key == down else expert_names[:2]))
            for expert, matrices in enumerate(x.view(count, len(names), -1, x.shape[2])):
                for name, matrix in zip(names, matrices, strict=True):
                    yield f"{own[1]}.{expert}.{name}.weight", matrix
        else:
            yield key, x.t() if self._model_type == "gpt2" and key.endswith(_CONV1D) else x
