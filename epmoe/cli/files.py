"""Users' text files, however an editor saved them. Every error names the file."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from epmoe import ConfigError

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def user_path(name: str | os.PathLike[str]) -> Path:
    """No shell expands the ~ of `key=~/file`. Path.expanduser raises for an unknown user."""
    if "\0" in os.fspath(name):
        raise ConfigError(f"a path cannot hold a NUL, got {os.fspath(name)!r}")
    return Path(os.path.expanduser(name))


def read_text(path: str | os.PathLike[str]) -> str:
    """With no byte-order mark, and "\\n" for every line ending."""
    try:
        data = user_path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: this is not {encoding.upper()} text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is not text; save the file as UTF-8")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def _parsing(path: str | os.PathLike[str], language: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except Exception as error:  # a value that cannot be built gives any of Python's own errors
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"{path}: not valid {language}: {cause}") from None


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    with _parsing(path, "JSON"):
        content = json.loads(read_text(path))
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def _mapping_text(path: str | os.PathLike[str]) -> str:
    if not isinstance(yaml.compose(text := read_text(path)), yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines of the form `key: value`")
    return text


def read_saved_config(path: Path) -> dict[str, Any]:
    """A run's config.yaml, whose text is only text."""
    with _parsing(path, "YAML"):
        # Through JSON, so that a file edited by hand gives nothing but plain values.
        return dict(json.loads(json.dumps(yaml.safe_load(_mapping_text(path)), default=str)))


def literal(value: Any) -> Any:
    """With its text escaped, so that Hydra takes none of it for an interpolation."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def read_yaml(path: Path) -> dict[str, Any]:
    """As Hydra reads it: 1e3 is a number, and a repeated key is an error.

    A run's own config.yaml gives the settings that repeat the run in a new folder.
    """
    from omegaconf import OmegaConf  # here, because ranks import this module too

    if path.name == "config.yaml" and os.path.exists(path.with_name("run.json")):
        return {key: literal(v) for key, v in read_saved_config(path).items() if key != "output"}
    with _parsing(path, "YAML"):
        content: Any = OmegaConf.to_container(OmegaConf.create(_mapping_text(path)))
    return content


def read_prompts(path: str | os.PathLike[str]) -> list[str]:
    """One prompt a line. Blank lines, and the space around a prompt, are dropped."""
    lines = (line.strip().lstrip("\ufeff") for line in read_text(path).split("\n"))
    if not (prompts := [line for line in lines if line]):
        raise ConfigError(f"{path} holds no text; write one prompt on each line")
    return prompts
