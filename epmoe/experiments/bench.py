"""The parts of the benchmark that released docs showed."""

from epmoe.cli.bench import ffn, team, timing

__all__ = ["ffn", "team", "timing"]
