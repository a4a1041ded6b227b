"""The files of a safetensors checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from epmoe.errors import ConfigError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"

_repr = reprlib.Repr()
_repr.maxstring = 80
brief = _repr.repr  # for messages: a damaged file may hold a value of any size


def _is_local(location: str | os.PathLike[str]) -> bool:
    return isinstance(location, os.PathLike) or os.path.lexists(location or ".")


def lasting_location(location: str | os.PathLike[str]) -> str | Path:
    """It names the same checkpoint from any working directory."""
    return Path(location).absolute() if _is_local(location) else os.fspath(location)


class Checkpoint:
    """Reads lazily: a shard is fetched when one of its tensors is asked for, and only mapped."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        if not isinstance(location, str | os.PathLike):
            raise ConfigError(f"checkpoint must be a path or a name, got {type(location).__name__}")
        self.name = os.fsdecode(location)
        self._is_local = _is_local(location)
        self._open_shards: dict[str, Any] = {}
        self.config = self._read_json("config.json")
        self._shard_of = self._list_tensors()

    def _list_tensors(self) -> dict[str, str]:
        """From the file that transformers would choose."""
        if (named := self.config.get("transformers_weights")) is not None:
            if not isinstance(named, str):
                raise self.error(f"transformers_weights must name a file, got {brief(named)}")
            return self._read_index(named) if named.endswith(".json") else self._tensors_of(named)
        if not self._find(_INDEX):
            return self._tensors_of(_WEIGHTS)
        shard_of = self._read_index(_INDEX)
        if self._is_local and self._find(_WEIGHTS) and _WEIGHTS not in shard_of.values():
            return self._tensors_of(_WEIGHTS)  # the shards are left from an earlier save
        return shard_of

    def _tensors_of(self, file: str) -> dict[str, str]:
        return dict.fromkeys(self._shard(file).keys(), file)

    def _read_index(self, file: str) -> dict[str, str]:
        shard_of = self._read_json(file).get("weight_map")
        if not isinstance(shard_of, dict) or not all(type(v) is str for v in shard_of.values()):
            raise self.error(f"{file} must have a weight_map from tensors to file names")
        return shard_of

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"checkpoint {self.name}: {problem}")

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._shard_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def view(self, tensor: str) -> Any:
        """A stored tensor, of which indexing reads only the part asked for."""
        if tensor not in self:
            raise self.error(f"there is no tensor {tensor}")
        try:
            view = self._shard(self._shard_of[tensor]).get_slice(tensor)
        except SafetensorError as error:
            raise self.error(f"{self._shard_of[tensor]}: {error}") from None
        return view

    def _find(self, file: str) -> Path | None:
        if self._is_local:
            path = Path(self.name, file)
            return path if os.path.lexists(path) else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, file))
        except (EntryNotFoundError, OSError, ValueError) as error:
            if file == _INDEX and isinstance(error, EntryNotFoundError):
                return None
            cause = str(error).strip().partition("\n")[0]
            raise self.error(f"not a folder, and the Hub did not give {file}: {cause}") from error

    def _require(self, file: str) -> Path:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise self.error(f"it names {brief(file)}, which is outside the checkpoint")
        if not (path := self._find(file)):
            raise self.error(f"there is no {brief(file)[1:-1]}")
        if not os.path.isfile(path):  # reading a pipe would wait for ever
            raise self.error(f"{file} is not a file, nor a link to one")
        return path

    def _read_json(self, file: str) -> dict[str, Any]:
        path = self._require(file)
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise self.error(f"cannot read {file}: {error}") from None
        if not isinstance(content, dict):
            raise self.error(f"{file} must hold a JSON object")
        return content

    def _shard(self, file: str) -> Any:
        if file not in self._open_shards:
            path = self._require(file)
            try:
                self._open_shards[file] = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise self.error(f"cannot read {file}: {error}") from None
        return self._open_shards[file]
