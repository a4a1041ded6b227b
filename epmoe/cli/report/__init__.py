"""`epmoe report`: stored results as one self-contained page, and its figures."""

import argparse
import os
import sys

from epmoe import ConfigError
from epmoe.cli.folder import new_folder, writing
from epmoe.cli.report.results import read_results


def _parse(arguments: list[str]) -> tuple[list[str], str | None]:
    """Not through Hydra, whose grammar refuses much of what a folder's name may hold."""
    parser = argparse.ArgumentParser(
        prog="epmoe report",
        usage="epmoe report DIR [DIR ...] [output=FOLDER]",
        epilog="output= names a new or empty folder; the default is a new one under outputs/",
    )
    parser.add_argument(
        "words", nargs="+", metavar="DIR", help="results of run or bench, or a folder above them"
    )
    folders, output = [], None
    for word in parser.parse_args(arguments).words:
        key, equals, value = word.partition("=")
        if equals and key == "output":
            output = None if value in ("", "null") else value
        elif equals and key.isidentifier() and not os.path.exists(word):
            raise ConfigError(f"there is no folder {word!r} and no key {key!r}; the key is output")
        else:
            folders.append(word)
    if not folders:
        raise ConfigError("name a folder of results, as in `epmoe report outputs`")
    return folders, output


def main(arguments: list[str]) -> int:
    folders, output = _parse(arguments)
    results = read_results(folders)
    os.environ.pop("MPLBACKEND", None)  # unused here, and a notebook's stops matplotlib's import
    try:
        from epmoe.cli.report.page import render
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error}; install epmoe with its extra [report]") from None
    files = render(results)
    with writing():
        folder = new_folder("report", output)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    for name, cause in results.unfinished + results.left_out:
        print(f"epmoe: {name}: {cause}", file=sys.stderr)
    print(folder / "index.html")
    return 0
