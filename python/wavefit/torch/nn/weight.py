"""A quantised weight as a tensor of floats."""

import contextlib
import math
import numbers
from collections.abc import Callable, Hashable
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves, tree_map_only

from wavefit._packed import PackedWeight, pack
from wavefit._plain_weight import PlainWeight
from wavefit._weight4bit import Weight4bit
from wavefit.torch.nn.packed_storage import Packed
from wavefit.torch.nn.storage import EightBit, FourBit, Stored

aten = torch.ops.aten

PICKLE_VERSION = 2
LABELS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_TENSOR_DATA: Any = torch._C.TensorBase.data


class FrozenWeightError(RuntimeError):
    """A write that a quantised weight would round away."""


def _refuse_write(how: str) -> NoReturn:
    raise FrozenWeightError(
        f"{how} cannot change a quantised weight, which would round small changes away. Work on "
        "weight.dequantize(), and quantise the result with weight.copy_(values)."
    )


def wrapper(cls: Any, shape: Any, **options: Any) -> Any:
    # Autograd cannot make an inference tensor a view of an ordinary one.
    with (
        torch.inference_mode(False)
        if torch.is_inference_mode_enabled()
        else contextlib.nullcontext()
    ):
        return Tensor._make_wrapper_subclass(cls, shape, **options)


class _Decoded(Tensor):
    """Any operation gets its values. Views of it refuse writes, which would reach only a copy."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _values_now(self) -> Tensor:
        raise NotImplementedError

    def _writer(self, values: Tensor) -> Callable[[], object]:
        """What brings a change to `values`, which came from `_values_now`, to the weight."""
        raise NotImplementedError

    def _own_operation(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return NotImplemented

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], _Decoded) else None
        result = NotImplemented if first is None else first._own_operation(func, args[1:], kwargs)
        if result is NotImplemented:
            result = func.decompose(*args, **kwargs)  # inference mode leaves that undone
        if result is not NotImplemented:
            return result
        if str(func) == "c10d.broadcast_.default":
            return _broadcast(func, *args)
        for index, formal in enumerate(func._schema.arguments):
            # The collectives' schemas do not say what they write, which is their first argument.
            writes = formal.is_write or (index == 0 and func.namespace == "c10d")
            given = args[index] if index < len(args) else kwargs.get(formal.name)
            if writes and any(isinstance(x, _Decoded) for x in tree_leaves(given)):
                _refuse_write(func.overloadpacket.__name__)
        args, kwargs = tree_map_only(_Decoded, lambda x: x._values_now(), (args, kwargs))
        result = func(*args, **kwargs)
        if first is None or not func.is_view:
            return result
        return tree_map_only(Tensor, partial(_View, write=first._writer(args[0])), result)

    def tolist(self) -> Any:
        return self._values_now().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self._values_now().numpy(force=force)
        values.flags.writeable = False
        return values


def _broadcast(func: Any, tensors: list[Tensor], *rest: Any) -> Any:
    """DistributedDataParallel starts by sending every parameter from the first process."""
    values = [x._values_now() if isinstance(x, _Decoded) else x for x in tensors]
    _, work = func(values, *rest)
    torch.distributed.Work.unbox(work).wait()
    for x, received in zip(tensors, values, strict=True):
        if isinstance(x, _Decoded):
            x._writer(received)()
    return tensors, work


class _View(_Decoded):
    def __new__(cls, decoded: Tensor, write: Any = None) -> Self:
        layout = {"strides": decoded.stride(), "storage_offset": decoded.storage_offset()}
        view: Self = wrapper(
            cls, decoded.shape, dtype=decoded.dtype, device=decoded.device, **layout
        )
        return view

    def __init__(self, decoded: Tensor, write: Any = None) -> None:
        self.decoded, self._write = decoded, write or partial(_refuse_write, "a view")

    def _values_now(self) -> Tensor:
        return self.decoded

    def _writer(self, values: Tensor) -> Callable[[], object]:
        return self._write

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["decoded"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> "_View":
        return _View(tensors["decoded"])

    def data_ptr(self) -> int:
        return self.decoded.data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decoded)


class QuantizedWeight(_Decoded):
    """The `weight` of a quantised layer. It has the logical shape and a floating-point type.

    Reading it gives its values. A cast changes its type and not its bytes. `copy_`, `fill_` and
    `zero_` quantise new values into it, and `mul_` and `div_` take a number. Other writes raise.
    """

    _stored: Stored
    _retired: dict[Hashable, dict[str, Tensor]]

    def __new__(cls, source: Any, dtype: Any = None, requires_grad: bool = False) -> Self:
        """From a `Stored`, or as `nn.Parameter` is called, which is how accelerate moves one."""
        is_parameter = isinstance(source, QuantizedWeight)
        stored, dtype = (source._stored, source.dtype) if is_parameter else (source, dtype)
        weight: Self = wrapper(cls, stored.shape, dtype=dtype, device=stored.device)
        weight._hold(stored)
        weight._retired = {}
        weight._is_param = is_parameter
        return weight.requires_grad_(requires_grad)

    def _hold(self, stored: Stored) -> None:
        self._stored = stored
        vars(self).update(stored.tensors)  # where PyTorch's compiler looks for them

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Its values in an ordinary tensor, of `dtype` or else its own."""
        dtype = dtype or self.dtype
        stored: Stored = stored_of(self)
        return stored.dequantize(torch.float32 if dtype is torch.float64 else dtype).to(dtype)

    def overwrite(self, new: Stored) -> None:
        """Copies a weight of the same shape into this one's memory, whatever its format.

        A captured graph goes on reading that memory. If it would misread the new format it gives
        NaN, since the old scales are set to NaN and kept.
        """
        old = self._stored
        new = new.moved(lambda x: x.to(old.device))
        if new.layout == old.layout:
            places = old.tensors
        else:
            places = self._retired.pop(new.layout, {}) | old.reusable()
        tensors = {name: _copied(x, places.get(name)) for name, x in new.tensors.items()}
        if new.layout != old.layout:
            old.spoil()
            if self.is_cuda:
                self._retired[old.layout] = old.tensors
        if new.form != old.form or any(
            x is not old.tensors.get(name) for name, x in tensors.items()
        ):
            self._hold(new.of(new.form, tensors))
        old.note_write(self._stored)

    def keep_for_graphs(self, scale: Tensor) -> None:
        """Does the same for a layer's own scale, which is about to go."""
        if scale.is_cuda:
            self._retired[scale.data_ptr()] = {"scale": scale.fill_(math.nan)}

    def _values_now(self) -> Tensor:
        return self.dequantize()

    def _writer(self, values: Tensor) -> Callable[[], object]:
        return partial(self._copy, values)

    def _own_operation(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        packet, stored = func.overloadpacket, self._stored
        # FSDP2 takes the whole of a gathered weight with as_strided.
        is_whole = packet is aten.as_strided and [*args] == [[*self.shape], [*self.stride()], 0]
        if is_whole or packet in (aten.detach, aten.alias):
            return QuantizedWeight(stored, self.dtype)
        dtype = kwargs.get("dtype") or self.dtype
        if packet in (aten.clone, aten._to_copy) and dtype in LABELS:
            device = kwargs.get("device") or self.device
            return QuantizedWeight(stored.moved(lambda x: x.to(device, copy=True)), dtype)
        if packet is aten.copy_:
            self._copy(args[0])
        elif packet in (aten.fill_, aten.zero_):
            self._copy(torch.as_tensor(args[0] if args else 0.0))
        elif packet in (aten.mul_, aten.div_) and isinstance(args[0], numbers.Real) and not kwargs:
            stored.multiply(float(args[0]) if packet is aten.mul_ else 1 / float(args[0]))
            stored.note_write(stored)
        else:
            return NotImplemented
        return self

    def _copy(self, values: Tensor) -> None:
        given = values._stored if isinstance(values, QuantizedWeight) else None
        if given and (given.shape, given.layout) == (self._stored.shape, self._stored.layout):
            return self.overwrite(given)
        if isinstance(values, _Decoded):
            values = values._values_now()
        dtype = values.dtype if values.dtype in LABELS[:3] else torch.float32
        values = values.detach().to(self.device, dtype).expand(self.shape)
        # Quantising its own values again would change them a little.
        if not self.is_meta and not torch.equal(values, self.dequantize(dtype)):
            self.overwrite(self._stored.encode(values))
        return None

    @property
    def data(self) -> "QuantizedWeight":
        return QuantizedWeight(self._stored, self.dtype)

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, QuantizedWeight) or type(other._stored) is not type(self._stored):
            _refuse_write("assigning to data")
        if other._stored is self._stored and other.dtype == self.dtype:
            return
        if (other.device, other.shape) == (self.device, self.shape):
            if other._stored is not self._stored:  # as after a cast, which made a copy
                self.overwrite(other._stored)
        else:
            self._hold(other._stored)
        _TENSOR_DATA.__set__(self, other)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            raise RuntimeError(
                "a quantised weight cannot require a gradient. Train an adapter on it, or keep its "
                "layer dense by naming it in skip."
            )

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of the codes and the scales."""
        return sum(x.nbytes for x in self._stored.tensors.values())

    def data_ptr(self) -> int:
        """That of the codes, so that tools which tell weights apart by address can."""
        return self._stored.tensors["packed"].data_ptr()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self._stored.tensors), (type(self._stored), self._stored.form, self.dtype)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], facts: Any, *_: Any) -> "QuantizedWeight":
        kind, form, dtype = facts
        return QuantizedWeight(kind.of(form, dict(tensors)), dtype)

    def __dir__(self) -> list[str]:
        # torch.export asks one weight which attributes to trace on all, whatever their formats.
        return [*super().__dir__(), *FourBit.SCALES, "nested_code", *EightBit.SCALES]

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        twin: Any = self.clone()
        vars(twin).update(
            {key: value for key, value in vars(self).items() if key not in vars(twin)}
        )
        twin._is_param = isinstance(self, torch.nn.Parameter)
        return twin  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        stored, is_parameter = self._stored, isinstance(self, torch.nn.Parameter)
        packed = stored.tensors["packed"]
        if packed.untyped_storage().nbytes() > packed.nbytes:  # a view would bring its whole base
            stored = stored.moved(torch.clone)
        return unpickle, (PICKLE_VERSION, stored.quantized, stored.scale, self.dtype, is_parameter)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight({self._stored.scheme}, shape={list(self.shape)}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    # torch.distributed.checkpoint follows each key of a state dict, such as "weight.absmax", as
    # attributes. These lead it away, as a `quant_state` here would pass for bitsandbytes' weight.
    _entries = SimpleNamespace(
        **dict.fromkeys(("absmax", "quant_map", "nested_absmax", "nested_quant_map")),
        **dict.fromkeys(("scales", "zeros", "global_scale", "order", "packed_state")),
        quant_state=SimpleNamespace(bitsandbytes__nf4=None, bitsandbytes__fp4=None),
    )

    @classmethod
    def _fqn_modifiers(cls) -> dict[str, str]:
        return dict.fromkeys(vars(cls._entries), "_entries")


def accept_entry_keys(sharded: Any) -> None:
    """Leads torch.distributed.checkpoint away on the DTensor of a sharded weight too."""
    sharded._entries = QuantizedWeight._entries
    sharded._fqn_modifiers = QuantizedWeight._fqn_modifiers


def store(quantized: Any, scale: Any) -> Stored:
    """From a weight as the operations take it, or one that is still to pack."""
    if isinstance(quantized, PlainWeight):
        quantized = pack(quantized)
    if isinstance(quantized, Weight4bit):
        return Packed(quantized) if isinstance(quantized, PackedWeight) else FourBit(quantized)
    return EightBit.adopt(quantized, scale)


def stored_of(weight: Any) -> Any:
    """A compiler sees the tensors of a QuantizedWeight only as its attributes."""
    stored = weight._stored
    if is_compiling():
        return stored.of(stored.form, {name: getattr(weight, name) for name in stored.tensors})
    return stored


def unpickle(version: int, *fields: Any) -> QuantizedWeight:
    if version != PICKLE_VERSION:
        raise ValueError(
            f"the weight is of version {version}, but this wavefit reads {PICKLE_VERSION}"
        )
    quantized, scale, dtype, is_parameter = fields
    weight = QuantizedWeight(store(quantized, scale), dtype)
    return QuantizedWeight(weight) if is_parameter else weight


def _copied(source: Tensor, place: Tensor | None) -> Tensor:
    """In `place`, which has as many bytes, or else in new memory."""
    if place is None:
        return source.clone()
    if (place.dtype, place.shape) != (source.dtype, source.shape):
        place = place.reshape(-1).view(source.dtype).view(source.shape)
    return place.copy_(source)
