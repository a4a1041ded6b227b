"""From command-line arguments to typed settings, through Hydra."""

import argparse
import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from epmoe.errors import ConfigError
from epmoe.experiments.settings import Model, one_of

Settings = TypeVar("Settings")

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the folder inside the package; a checkout has it beside the package.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def model_names() -> list[str]:
    return sorted(path.stem for path in (CONFIGS / "model").glob("*.yaml"))


def load_model(name: str) -> Model:
    one_of("model", name, model_names())
    return _typed(Model, OmegaConf.load(CONFIGS / "model" / f"{name}.yaml"))


def load_settings(command: str, schema: type[Settings], arguments: Sequence[str]) -> Settings:
    """`configs/<command>.yaml` with the user's overrides, as an instance of the dataclass."""
    files = (CONFIGS / f"{name}.yaml" for name in (command, "common"))
    keys = [line for path in files for line in path.read_text().splitlines() if "  # " in line]
    parser = argparse.ArgumentParser(
        prog=f"epmoe {command}",
        epilog="\n  ".join(["keys and their defaults:", *(line.lstrip(" -") for line in keys)])
        + f"\n\nmodels: {', '.join(model_names())}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    return compose(command, schema, parser.parse_args(arguments).overrides)


def compose(command: str, schema: type[Settings], overrides: Sequence[str]) -> Settings:
    ConfigStore.instance().store(name=f"{command}_schema", node=schema)
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        # The fields of a model are keys only once there is a model.
        models = [override for override in overrides if override.startswith("model=")]
        for override in models:
            one_of("model", override.removeprefix("model="), model_names())
        known = list(_keys(OmegaConf.to_container(hydra.compose(command, models))))
        for override in overrides:
            _check_key(override, known)
        try:
            return _typed(schema, hydra.compose(command, [_with_quoted_path(o) for o in overrides]))
        except (HydraException, ValueError, OmegaConfBaseException, yaml.YAMLError) as error:
            raise ConfigError(_in_one_line(error)) from None


def _typed(schema: type[Settings], config: Any) -> Settings:
    return cast(Settings, OmegaConf.to_object(OmegaConf.merge(schema, config)))


def _keys(tree: Any, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _check_key(override: str, known: list[str]) -> None:
    """Hydra would advise adding an unknown key with +, and nothing would then read it."""
    key, equals, _ = override.lstrip("+~").partition("=")
    if not equals:
        raise ConfigError(f"arguments are key=value, got {override!r}")
    if key not in known:
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "--help lists the keys"
        raise ConfigError(f"there is no key {key!r}; {hint}")


def _with_quoted_path(override: str) -> str:
    """Unquoted, Hydra's grammar refuses most of what a folder's name may hold."""
    key, _, value = override.partition("=")
    if key != "output" or value == "null" or value.startswith(("'", '"')):
        return override
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"


def _in_one_line(error: BaseException) -> str:
    lines = [str(part).partition("\n")[0] for part in (error, error.__cause__) if part]
    if key := getattr(error, "full_key", None) or getattr(error, "override", ""):
        lines.insert(0, key)
    return ": ".join(lines).removeprefix("Error merging override ")
