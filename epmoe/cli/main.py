"""The table of subcommands."""

import importlib
import sys
from collections.abc import Sequence

from epmoe.cli.failure import exit_status
from epmoe.cli.torchrun import check_variables

# Each names a module of this package that has `main(arguments: list[str]) -> int`.
COMMANDS = {
    "run": "run one MoE layer on several ranks and check it against the reference",
    "bench": "time each stage beside its peers and its floor",
    "generate": "generate text with a transformers model whose experts span the ranks",
    "trace": "record how a transformers model routes your text",
    "report": "turn the results of runs into one HTML page",
    "doctor": "check this machine, and say how to mend what fails",
}


def usage() -> str:
    rows = "".join(f"  {name:<10}{summary}\n" for name, summary in COMMANDS.items())
    return f"usage: epmoe COMMAND [key=value ...]\n\n{rows}\n`epmoe COMMAND --help` lists the keys."


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    return exit_status(lambda: _run(*words))


def _run(name: str, *rest: str) -> int:
    if name in ("-h", "--help"):
        print(usage())
        return 0
    if name not in COMMANDS:
        print(f"epmoe: there is no command {name!r}\n\n{usage()}", file=sys.stderr)
        return 2
    check_variables()
    return int(importlib.import_module(f"epmoe.cli.{name}").main(list(rest)))
