"""From command-line arguments to typed settings, through Hydra."""

import argparse
import dataclasses
import difflib
import os
import re
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from epmoe import ConfigError
from epmoe.cli.files import literal, user_path
from epmoe.cli.models import read_model
from epmoe.cli.settings import CONFIGS, Model, one_of

Settings = TypeVar("Settings")
_YAML = (".yaml", ".yml")
MODEL_FIELDS = [field.name for field in dataclasses.fields(Model)]


def config_files(group: str, folder: Path | None = None) -> dict[str, Path]:
    """A group's files by name. Those of the user's folder hide the shipped ones."""
    paths = (path for root in (CONFIGS, folder) if root for path in (root / group).glob("[!.]*"))
    return dict(sorted({p.stem: p for p in paths if p.suffix.lower() in _YAML}.items()))


def find_config(group: str, name: str, folder: Path | None = None) -> Path:
    """A file of the group, by its name or its path."""
    named, path = config_files(group, folder), user_path(name)
    if name in named:
        return named[name]
    if group == "model" and name and os.path.isdir(path):
        return path / "config.json"
    if path.suffix.lower() not in (*_YAML, ".json"):
        one_of(group, name, [*named, "or a file's path"])
    return path


def model_names() -> list[str]:
    return list(config_files("model"))


def load_model(name: str) -> Model:
    fields = read_model(path := find_config("model", name))
    with hydra_errors(path):
        return _typed(Model, fields)


def argument_parser(command: str) -> argparse.ArgumentParser:
    """Its help lists the lines of the command's config that have a comment."""
    lines = (CONFIGS / f"{command}.yaml").read_text(encoding="utf-8").splitlines()
    if "  - common" in lines:
        lines += (CONFIGS / "common.yaml").read_text(encoding="utf-8").splitlines()
    keys = [line.lstrip(" -") for line in lines if "  # " in line]
    epilog = "\n  ".join(["keys and their defaults:", *keys])
    if any(line.startswith("  - model:") for line in lines):
        epilog += f"\n\nmodels: {', '.join(model_names())}"
    parser = argparse.ArgumentParser(
        prog=f"epmoe {command}", epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    return parser


def load_settings(command: str, schema: type[Settings], arguments: Sequence[str]) -> Settings:
    """`configs/<command>.yaml` with the user's overrides, as an instance of the dataclass."""
    return compose(command, schema, argument_parser(command).parse_args(arguments).overrides)


def compose(command: str, schema: type[Settings], overrides: Sequence[str]) -> Settings:
    return Composer(command, schema).settings([Override.parse(text) for text in overrides])


@dataclass(frozen=True)
class Override:
    key: str
    value: str  # as typed after the equals sign
    file: Path | None = None  # None is the command line

    @classmethod
    def parse(cls, text: str) -> "Override":
        key, equals, value = text.lstrip("+").partition("=")
        if not equals:
            raise ConfigError(f"arguments are key=value, got {text!r}")
        return cls(key, value)

    def __str__(self) -> str:
        return f"{self.key}={self.value}"

    @property
    def is_quoted(self) -> bool:
        return re.fullmatch(r"""'([^'\\]|\\.)*'|"([^"\\]|\\.)*\"""", self.value) is not None

    @property
    def text(self) -> str:
        if not self.is_quoted:
            return self.value
        return str(OverridesParser.create().parse_overrides([f"key={self.value}"])[0].value())


def quoted(text: str) -> str:
    return str(QuotedString(text, Quote.single).with_quotes())


class Composer(Generic[Settings]):
    def __init__(self, command: str, schema: type[Settings], folder: Path | None = None) -> None:
        self.command, self._schema, self.folder = command, schema, folder
        types = typing.get_type_hints(schema)
        self._has_model = types.get("model") in (Model, Model | None)
        # Hydra's grammar refuses most of what a path or a prompt may hold, so these bypass it.
        self.text_keys = {key for key, kind in types.items() if kind in (str, str | None)}
        self.text_keys |= {"model", "model.name"} if self._has_model else set()

    def settings(self, overrides: Sequence[Override]) -> Settings:
        store = ConfigStore.instance()
        store.store(name=f"{self.command}_schema", node=self._schema)
        choice = []
        if path := self._model_file(overrides):
            store.store(group="model", name="chosen", node=_checked_model(path))
            choice = ["model=chosen"]
        values = [o for o in overrides if not (self._has_model and o.key == "model")]
        with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
            # The fields of a model are keys only once there is a model.
            known = list(_keys(OmegaConf.to_container(hydra.compose(self.command, choice))))
            for override in values:
                _check_key(override.key, known, override.file)
            with self.naming_files(overrides), hydra_errors():
                texts = [text for override in values for text in self._for_hydra(override)]
                config = hydra.compose(self.command, [*choice, *texts])
                return _typed(self._schema, config)

    @contextmanager
    def naming_files(self, overrides: Sequence[Override]) -> Iterator[None]:
        """An error about a key that a file has set names that file."""
        try:
            yield
        except ConfigError as error:
            path = self._model_file(overrides)
            files = dict.fromkeys(MODEL_FIELDS, path)
            files |= {o.key.removeprefix("model."): o.file for o in overrides if o.key != "model"}
            key = next((word for word in re.findall(r"\w+", str(error)) if word in files), None)
            if key is None or (file := files[key]) is None or file.is_relative_to(CONFIGS):
                raise
            raise ConfigError(f"{file}: {error}") from None

    def _model_file(self, overrides: Sequence[Override]) -> Path | None:
        chosen = [o for o in overrides if o.key == "model" and self._has_model]
        if not chosen or chosen[-1].value == "null":  # the command's default
            return None
        try:
            return find_config("model", chosen[-1].text, self.folder)
        except ConfigError as error:
            raise ConfigError(_from(chosen[-1].file, str(error))) from None

    def _for_hydra(self, override: Override) -> list[str]:
        if override.key == "model.activation":  # Hydra would merge a mapping into the model's own
            return [f"{override.key}=null", str(override)]
        if override.key not in self.text_keys or override.value == "null" or override.is_quoted:
            return [str(override)]
        return [f"{override.key}={quoted(literal(override.value))}"]


@contextmanager
def hydra_errors(file: Path | None = None) -> Iterator[None]:
    try:
        yield
    except (
        HydraException,
        ValueError,
        OverflowError,
        OmegaConfBaseException,
        yaml.YAMLError,
    ) as error:
        raise ConfigError(_from(file, _in_one_line(error))) from None


def _checked_model(path: Path) -> dict[str, Any]:
    fields = read_model(path)
    for key in fields:
        _check_key(str(key), MODEL_FIELDS, path)
    with hydra_errors(path):
        return dict(literal(dataclasses.asdict(_typed(Model, fields))))


def _typed(schema: type[Settings], config: Any) -> Settings:
    return cast(Settings, OmegaConf.to_object(OmegaConf.merge(schema, config)))


def _keys(tree: Any, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _check_key(key: str, known: list[str], file: Path | None) -> None:
    """Hydra would advise adding an unknown key with +, and nothing would then read it."""
    if key not in known:
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "--help lists the keys"
        raise ConfigError(_from(file, f"there is no key {key!r}; {hint}"))


def _from(file: Path | None, message: str) -> str:
    return f"{file}: {message}" if file else message


def _in_one_line(error: BaseException) -> str:
    lines = [str(part).partition("\n")[0] for part in (error, error.__cause__) if part]
    if key := getattr(error, "full_key", None) or getattr(error, "override", ""):
        lines.insert(0, key)
    return ": ".join(lines).removeprefix("Error merging override ")
