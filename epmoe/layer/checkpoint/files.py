"""The files of a safetensors checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from epmoe.errors import ConfigError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Checkpoint:
    """Reads lazily: a shard is fetched when one of its tensors is asked for, and only mapped."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.name = os.fspath(location)
        self._is_local = isinstance(location, os.PathLike) or Path(location).exists()
        self._open_shards: dict[str, Any] = {}
        self.config = self._read_json("config.json")
        self._shard_of: dict[str, str]
        if self._find(_INDEX):
            self._shard_of = self._read_json(_INDEX).get("weight_map", {})
        else:
            self._shard_of = dict.fromkeys(self._shard(_WEIGHTS).keys(), _WEIGHTS)

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"checkpoint {self.name}: {problem}")

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._shard_of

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
            return path if path.is_file() else None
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
            raise self.error(f"{_INDEX} names {file}, which is outside the checkpoint")
        if not (path := self._find(file)):
            raise self.error(f"there is no {file}")
        return path

    def _read_json(self, file: str) -> dict[str, Any]:
        path = self._require(file)
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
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
