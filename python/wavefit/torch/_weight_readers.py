"""Finds the layers whose `weight` other modules use directly, and would misread as stored bytes.

T5 casts its activations to `self.wo.weight.dtype`, and Mamba multiplies by `self.dt_proj.weight`.
Such uses are found in the bytecode of `forward`, which needs neither an input nor a source file.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_TRUE_OF_BYTES = {"device", "is_cuda", "is_meta"}
# These hand the weights of all their layers to fused functions.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def read_directly(modules: dict[str, nn.Module]) -> set[str]:
    """Given all of a model's modules by name, the names of those whose weight is so used."""
    paths = {kind: _weight_paths(kind) for kind in set(map(type, modules.values()))}
    read: set[int] = set()
    for module in modules.values():
        if isinstance(module, _FUSED):
            read.update(map(id, module.children()))
        # BLOOM slices half of its weights, but only under this setting.
        elif getattr(module, "slow_but_exact", True):
            for path in paths[type(module)]:
                read.update(map(id, _meant_by(path, module)))
    return {name for name, module in modules.items() if id(module) in read}


def _meant_by(path: str, reader: nn.Module) -> list[nn.Module]:
    """A path may start at an element, as `attention.output` does in `block.attention.output`."""
    inside = dict(reader.named_modules(remove_duplicate=False))
    if path in inside:
        return [inside[path]]
    return [module for name, module in inside.items() if name.endswith(f".{path}")]


def _weight_paths(kind: type) -> set[str]:
    """What comes before `.weight` in `forward`, and in the methods that it may reach."""
    paths: set[str] = set()
    seen, pending = {"forward"}, ["forward"]
    while pending:
        for code in _definitions(kind, pending.pop()):
            pending += set(code.co_names) - seen
            seen.update(code.co_names)
            paths.update(filter(None, map(_weight_path, _attribute_chains(code))))
    return paths


def _definitions(kind: type, name: str) -> Iterator[CodeType]:
    """Of a method or property, in every base class, as `super()` may lead to any."""
    for base in kind.__mro__:
        member = vars(base).get(name)
        member = member.fget if isinstance(member, property) else member
        if inspect.isfunction(member) and base is not nn.Module:
            yield from _with_nested(getattr(inspect.unwrap(member), "__code__", member.__code__))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _attribute_chains(code: CodeType) -> Iterator[list[str]]:
    """`self.wo.weight.dtype` gives ["wo", "weight", "dtype"]."""
    if "weight" not in code.co_names:
        return
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in _ATTRIBUTE_LOADS:
            chain.append(instruction.argval)
        elif chain and instruction.opname != "EXTENDED_ARG":
            yield chain
            chain = []


def _weight_path(chain: list[str]) -> str:
    if "weight" not in chain or _TRUE_OF_BYTES.intersection(chain):
        return ""
    return ".".join(chain[: chain.index("weight")])
