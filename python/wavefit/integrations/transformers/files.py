"""Finds a transformers checkpoint's files, and reads its tensors one at a time."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors
import torch
from transformers.utils import cached_file

from wavefit._checkpoints import json_object
from wavefit.formats.base import Tensors
from wavefit.formats.gptq import GPTQ

HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_MAX_JSON_BYTES = 256 << 20
_OTHER_FILES = {
    ".gguf": "is in the GGUF format",
    ".onnx": "is in the ONNX format",
    "adapter_config.json": "is a PEFT adapter, for PeftModel.from_pretrained(model, folder)",
    "pytorch_model.bin": "is in PyTorch's pickle format",
    "pytorch_model.bin.index.json": "is in PyTorch's pickle format",
}


class Source:
    """A folder, or a name on the hub."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.options = name, options
        if Path(name).is_file() or name.endswith(".gguf"):
            _refuse_other_files(name, [name])
            raise ValueError(f"{name} is a file, but must be a folder or a name on the hub")
        if name.startswith(("/", ".")) and not Path(name).is_dir():
            raise FileNotFoundError(f"there is no folder {name}")

    def find(self, file: str) -> str | None:
        path: str | None = cached_file(
            self.name, file, _raise_exceptions_for_missing_entries=False, **self.options
        )
        return path

    def require(self, file: str) -> str:
        if (path := self.find(file)) is None:
            _refuse_other_files(self.name, self._listing())
            raise FileNotFoundError(f"{self.name} has no {file}")
        return path

    def read_json(self, file: str) -> dict[str, Any]:
        path = Path(self.require(file))
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"{file} of {self.name} is too large; the limit is 256 MiB")
        return json_object(path.read_bytes(), f"{file} of {self.name}")

    def read_optional_json(self, file: str) -> dict[str, Any] | None:
        return None if self.find(file) is None else self.read_json(file)

    def _listing(self) -> list[str]:
        """Only to explain an error, so a hub that does not answer has no files."""
        if Path(self.name).is_dir():
            folder = Path(self.name, self.options.get("subfolder") or "")
            return [path.name for path in folder.glob("*")]
        if not self.options.get("local_files_only"):
            options = {key: self.options.get(key) for key in ("revision", "token")}
            with contextlib.suppress(Exception):
                return huggingface_hub.list_repo_files(self.name, **options)
        return []


def _refuse_other_files(name: str, files: list[str]) -> None:
    if any(file.endswith(".safetensors") and "adapter" not in file for file in files):
        return
    for ending, what in _OTHER_FILES.items():
        if any(file.endswith(ending) for file in files):
            raise ValueError(f"{name} {what}; wavefit reads whole models in safetensors files")


Join = Callable[[list[torch.Tensor]], torch.Tensor]


class _Joined(NamedTuple):
    """Answers as an open file of one entry does, and as that entry's header."""

    parts: list[tuple[Any, str]]
    join: Join
    shape: tuple[int, ...]
    type_name: str

    def get_tensor(self, _: str) -> torch.Tensor:
        return self.join([file.get_tensor(key) for file, key in self.parts])

    def get_slice(self, _: str) -> "_Joined":
        return self

    def get_shape(self) -> tuple[int, ...]:
        return self.shape

    def get_dtype(self) -> str:
        return self.type_name


class Safetensors(Tensors):
    """A checkpoint's tensors. Each look-up reads one, as a mapped file would stay in memory.

    With the `backend` "mmap", a reader of part of a tensor reads only that part.
    """

    def __init__(
        self,
        source: Source,
        variant: str | None,
        stack: contextlib.ExitStack,
        backend: str = "pread",
    ) -> None:
        self._files: dict[str, Any] = {}
        self._stored_keys: dict[str, str] = {}
        tag = f".{variant}" if variant else ""
        whole, index = f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"
        is_whole = source.find(whole) is not None
        if is_whole or source.find(index) is None:
            whole = whole if is_whole or variant else _autogptq_file(source) or whole
            file = _open(source.require(whole), stack, backend)
            self._files = dict.fromkeys(file.keys(), file)
            return
        shards = source.read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(map(_is_shard, shards.values())):
            raise ValueError(
                f"{index} of {source.name} needs a weight_map from tensors to the names of "
                "safetensors files beside it"
            )
        names = sorted(set(shards.values()))
        files = {name: _open(source.require(name), stack, backend) for name in names}
        held = {name: set(file.keys()) for name, file in files.items()}
        for key, name in shards.items():
            if key not in held[name]:
                raise ValueError(f"{index} puts {key!r} in {name}, which does not have it")
        # As in transformers, a tensor that the index leaves out still counts.
        self._files = {key: files[name] for name, keys in held.items() for key in keys}
        self._files |= {key: files[name] for key, name in shards.items()}

    def __getitem__(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[key].get_tensor(self._stored_keys.get(key, key))
        return tensor

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def rename(self, key: str, new_key: str) -> None:
        """If there is such an entry."""
        if key in self._files:
            self._files[new_key] = self._files.pop(key)
            self._stored_keys[new_key] = key

    def join(self, keys: list[str], new_key: str, join: Join) -> None:
        """Puts one entry in the place of several, which are read only when it is."""
        parts = [(self._files[key], self._stored_keys.get(key, key)) for key in keys]
        shape = join([torch.empty(self.shape(key), device="meta") for key in keys]).shape
        joined = _Joined(parts, join, tuple(shape), self.type_name(keys[0]))
        for key in keys:
            del self._files[key]
        self._files[new_key] = joined

    def _header(self, key: str) -> Any:
        return self._files[key].get_slice(self._stored_keys.get(key, key))

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._header(key).get_shape())

    def type_name(self, key: str) -> str:
        return str(self._header(key).get_dtype())


def _autogptq_file(source: Source) -> str | None:
    """AutoGPTQ names the file after its settings, unless it is given a name."""
    fields = source.read_optional_json(GPTQ.side_file) or {}
    usual = f"gptq_model-{fields.get('bits')}bit-{fields.get('group_size')}g"
    names = [f"{base}.safetensors" for base in (fields.get("model_file_base_name"), usual) if base]
    return next((name for name in names if fields and _is_shard(name) and source.find(name)), None)


def _is_shard(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and Path(name).name == name


def _open(path: str, stack: contextlib.ExitStack, backend: str) -> Any:
    try:
        return stack.enter_context(safetensors.safe_open(path, framework="pt", backend=backend))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({error})") from None
