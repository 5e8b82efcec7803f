"""One rank's part of a quantised weight, as FSDP2 holds it.

No format can be cut at any row, so a rank holds rows of the weight's state dict entries instead.
A checkpoint is then views of the shards, with the keys and shapes of an unsharded layer's.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from wavefit._arrays import dtype_name
from wavefit.torch.nn.storage import JSON_SUFFIXES, Stored
from wavefit.torch.nn.weight import LABELS, QuantizedWeight, accept_entry_keys, wrapper

aten = torch.ops.aten

_ALIGNMENT = 16  # which the quickest kernels need
_MARK = "_of_wavefit_shard"


def refuse_sharded(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} needs the whole of a quantised weight, but FSDP has sharded it. Use it within a "
        "call of the module that fully_shard was given, or after that module's unshard()."
    )


def require_same_format(key: str, found: object, own: object) -> None:
    """FSDP makes its buffers once."""
    if found != own:
        raise ValueError(
            f"{key!r} is {found}, but the layer's is {own}, and a sharded layer cannot change its "
            "format"
        )


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_like(x, device="meta")


class ShardLayout:
    """Where a rank's bytes have each array. Arrays are cut as `torch.chunk` cuts them.

    `stored` and `arrays` describe the whole weight, on the meta device. An array's name is what its
    key has after the weight's. Every rank has a copy of one with no axes.
    """

    def __init__(self, stored: Stored, arrays: dict[str, Tensor], rank: int, ranks: int) -> None:
        self.stored, self.rank, self.ranks = stored.moved(_on_meta), rank, ranks
        self.arrays = {name: _on_meta(x) for name, x in arrays.items()}
        self.spans: list[slice] = []
        self.nbytes = 0
        for x in self.arrays.values():
            size = x[: self._most_rows(x)].nbytes if x.ndim else x.nbytes
            self.spans.append(slice(self.nbytes, self.nbytes + size))
            self.nbytes += size + -size % _ALIGNMENT

    def _most_rows(self, x: Tensor) -> int:
        return -(-len(x) // self.ranks)

    def own_rows(self, x: Tensor) -> Tensor:
        if x.ndim == 0:
            return x
        return x[self.rank * self._most_rows(x) :][: self._most_rows(x)]

    def split(self, data: Tensor) -> list[Tensor]:
        """The bytes of each array, padded to the same length on every rank."""
        return [data[span] for span in self.spans]

    def own_arrays(self, data: Tensor) -> dict[str, Tensor]:
        """Each has its own storage over `data`, as PyTorch's ways of saving expect."""
        pieces = (data.new_empty(0).set_(data.untyped_storage()[span]) for span in self.spans)
        pairs = zip(self.arrays.items(), pieces, strict=True)
        return {name: _viewed(raw, self.own_rows(like)) for (name, like), raw in pairs}

    def whole_arrays(self, gathered: Sequence[Tensor]) -> dict[str, Tensor]:
        pairs = zip(self.arrays.items(), gathered, strict=True)
        return {name: _viewed(raw, like) for (name, like), raw in pairs}


def _viewed(raw: Tensor, like: Tensor) -> Tensor:
    return raw.view(like.dtype)[: like.numel()].view(like.shape)


def _entries_of(stored: Stored) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Its arrays, and apart from them its JSON."""
    entries = stored.state_dict("")
    texts = {name: entries.pop(name) for name in JSON_SUFFIXES if name in entries}
    return entries, {name: text.to("cpu", copy=True) for name, text in texts.items()}


class WeightShard(Tensor):
    """The local tensor of a sharded `weight`. It has no values, and its shape only serves FSDP.

    Its bytes are `raw`. `texts` are the JSON entries, which every rank keeps on the CPU.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, raw: Tensor, *_: Any) -> Self:
        shard: Self = wrapper(cls, like.shape, dtype=like.dtype, device=raw.device)
        return shard

    def __init__(
        self, like: Tensor, raw: Tensor, parts: ShardLayout, texts: dict[str, Tensor]
    ) -> None:
        self.raw, self.parts, self.texts = raw, parts, texts

    @classmethod
    def cut(cls, weight: QuantizedWeight, rank: int, ranks: int, raw_options: Any) -> Self:
        """`raw_options` are those of `torch.zeros`, and say where the bytes are to be."""
        arrays, texts = _entries_of(weight._stored)
        parts = ShardLayout(weight._stored, arrays, rank, ranks)
        raw = torch.zeros(parts.nbytes, dtype=torch.uint8, **raw_options)
        # With the first rank's shape, FSDP finds nothing to pad.
        like = torch.empty(weight.shape, dtype=weight.dtype, device="meta").chunk(ranks)[0]
        shard = cls(like, raw, parts, texts)
        shard._fill(arrays)
        return shard

    def _fill(self, arrays: dict[str, Tensor]) -> None:
        for name, place in self.parts.own_arrays(self.raw).items():
            place.copy_(self.parts.own_rows(arrays[name]))

    def overwrite(self, new: Stored, key: str) -> None:
        """Takes its part of `new`, which a state dict had under `key`."""
        arrays, texts = _entries_of(new)
        found = _described(new.moved(_on_meta), arrays)
        require_same_format(key, found, _described(self.parts.stored, self.parts.arrays))
        self._fill(arrays)
        for name, text in texts.items():
            self.texts[name].data = text

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], None]:
        """With this signature FSDP takes inputs of any size, and it never casts them.

        PyTorch 2.11 copies only the first input of a lone rank.
        """
        return self.parts.split(self.raw) if self.parts.ranks > 1 else [self.raw], None

    def fsdp_post_all_gather(
        self, outputs: Sequence[Tensor], _: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[QuantizedWeight, list[Tensor]] | None:
        """FSDP frees `outputs`, and the tensors that this first returns, by resizing their storage.

        Autograd keeps those very tensors for the backward pass, so later calls refill them.
        """
        parts, storages = self.parts, [x.untyped_storage() for x in outputs]
        arrays = parts.whole_arrays(outputs if parts.ranks > 1 else parts.split(outputs[0]))
        new = parts.stored.rebuilt(arrays | self.texts)
        own = [name for name, x in new.tensors.items() if x.untyped_storage() not in storages]
        if out is not None:
            for name in own:
                out._stored.tensors[name].data.copy_(new.tensors[name])  # unseen by autograd
        if len(own) == len(new.tensors):
            for storage in storages:
                storage.resize_(0)
        if out is not None:
            return None
        return QuantizedWeight(new, dtype), [new.tensors[name] for name in own]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        shard, packet, kwargs = args[0], func.overloadpacket, kwargs or {}
        if not isinstance(shard, cls):
            refuse_sharded(packet.__name__)
        like = torch.empty(shard.shape, dtype=kwargs.get("dtype") or shard.dtype, device="meta")
        if packet in (aten.detach, aten.alias, aten.view, aten.slice):
            return cls(func(like, *args[1:]), shard.raw, shard.parts, shard.texts)
        if packet is aten.is_pinned:
            return shard.raw.is_pinned()
        if packet in (aten.clone, aten._to_copy, aten._pin_memory) and like.dtype in LABELS:
            options = {name: value for name, value in kwargs.items() if name != "dtype"}
            texts = {name: text.clone() for name, text in shard.texts.items()}
            return cls(like, func(shard.raw, *args[1:], **options), shard.parts, texts)
        result = func.decompose(*args, **kwargs)  # inference mode leaves that undone
        return refuse_sharded(packet.__name__) if result is NotImplemented else result

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.raw.nbytes

    def data_ptr(self) -> int:
        return self.raw.data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        parts = self.parts
        return (
            f"WeightShard({parts.stored.scheme}, part {parts.rank + 1} of {parts.ranks}, "
            f"device={self.device})"
        )


def _described(stored: Stored, arrays: dict[str, Tensor]) -> str:
    sizes = ", ".join(f"{dtype_name(x.dtype)} {list(x.shape)}" for x in arrays.values())
    return f"{stored.layout} in arrays of {sizes}"


def shard_of(weight: Any) -> WeightShard | None:
    """None unless `weight` is a quantised one that is sharded just now."""
    local = getattr(weight, "_local_tensor", None)
    return local if isinstance(local, WeightShard) else None


def distributed_like(weight: Any, local: Tensor, whole: Tensor) -> Any:
    """A DTensor that is cut as `weight` is. `from_local` would take `local` off the CPU."""
    facts = weight._spec.tensor_meta._replace(
        shape=whole.shape, stride=whole.stride(), dtype=whole.dtype
    )
    return type(weight)(local, replace(weight._spec, tensor_meta=facts), requires_grad=False)


def sharded_entries(weight: Any, key: str) -> dict[str, Tensor]:
    """The state dict of a sharded weight. It shares the shard's memory, and needs no other rank."""
    shard = weight._local_tensor
    accept_entry_keys(weight)
    arrays = {
        name: distributed_like(weight, x, shard.parts.arrays[name]) if x.ndim else x
        for name, x in shard.parts.own_arrays(shard.raw).items()
    }
    entries = {key + name: x for name, x in (arrays | shard.texts).items()}
    for x in entries.values():
        vars(x)[_MARK] = True
    return entries


def is_sharded_entry(entry: Any) -> bool:
    return hasattr(entry, _MARK)


def as_bytes(codes: Any) -> Any:
    """A DTensor of an 8-bit type as uint8, since gloo cannot gather FP8."""
    whole = torch.empty(codes.shape, dtype=torch.uint8, device="meta")
    return distributed_like(codes, codes.to_local().view(torch.uint8), whole)


def whole_entry(entry: Any) -> Any:
    """Gathers a DTensor. Any other stays as it is."""
    if not hasattr(entry, "device_mesh"):
        return entry
    entry = entry.detach().to(entry.device_mesh.device_type)
    return (as_bytes(entry) if entry.itemsize == 1 else entry).full_tensor().view(entry.dtype)
