"""A quantised weight."""

from collections.abc import Callable, Mapping
from typing import Any

from wavefit import _abi, _checkpoint4bit
from wavefit._arrays import Array, dtype_name
from wavefit._format4bit import Format4bit
from wavefit._frameworks import StoredWeight


class Weight4bit(StoredWeight):
    """A tensor in bitsandbytes' 4-bit format, from `quantize_4bit` or `from_state_dict`."""

    def __init__(self, form: Format4bit, arrays: dict[str, Array]) -> None:
        self._format = form
        self._arrays = arrays
        self._described: tuple[list[int], bytes] = ([], b"")

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Array], key: str) -> "Weight4bit":
        """Adopts the entries that bitsandbytes saves under `key`, without copying them.

        Raises ValueError, naming the entry, if one is missing or disagrees with the others.
        """
        return cls(*_checkpoint4bit.read(tensors, key))

    def state_dict(self, key: str) -> dict[str, Array]:
        """The entries that bitsandbytes would save under `key`. They share this weight's memory."""
        return _checkpoint4bit.write(self._format, self._arrays, key)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._format.shape

    @property
    def dtype(self) -> Any:
        """The type that it was quantised from, and that it dequantises to by default."""
        return self._named_dtype(self._format.dtype)

    @property
    def code(self) -> str:
        return self._format.code

    @property
    def block_size(self) -> int:
        return self._format.block_size

    @property
    def nested(self) -> bool:
        return self._format.nested

    @property
    def packed(self) -> Array:
        """The nibbles, as one column."""
        return self._arrays["packed"]

    @property
    def nbytes(self) -> int:
        """Of the nibbles and the scales together."""
        return sum(array.nbytes for array in self._arrays.values())

    def stored_as(self, dtype: Any) -> "Weight4bit":
        """This weight with the same packed bytes labelled as `dtype`, like `quant_storage`."""
        name = dtype_name(dtype)
        width = self._framework.empty((0,), name, "cpu").itemsize
        if self.packed.nbytes % width:
            raise ValueError(
                f"the weight has {self.packed.nbytes} bytes, which is no whole number of {name}"
            )
        return Weight4bit(
            self._format, self._arrays | {"packed": self._framework.relabel(self.packed, name)}
        )

    def __repr__(self) -> str:
        return (
            f"Weight4bit(shape={self.shape}, dtype={self._format.dtype}, code={self.code!r}, "
            f"block_size={self.block_size}, nested={self.nested}, device={str(self.device)!r})"
        )

    def _mapped(self, function: Callable[[Array], Array]) -> "Weight4bit":
        return Weight4bit(self._format, {name: function(x) for name, x in self._arrays.items()})

    def _bytes(self) -> Array:
        return self.packed

    def _describe(self) -> bytes:
        """The weight as a wavefit_weight_4bit."""
        arrays = self._arrays.values()
        # share_memory_() and its like move a tensor's memory in place.
        addresses = list(map(self._framework.address, arrays))
        known_addresses, description = self._described
        if addresses != known_addresses:
            buffers = [(at, array.nbytes) for at, array in zip(addresses, arrays, strict=True)]
            description = _abi.weight_4bit(
                self.code,
                self.block_size,
                self._placement.id,
                self.shape,
                buffers,
                self._format.details,
            )
            self._described = addresses, description
        return description
