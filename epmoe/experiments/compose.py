"""The shipped model shapes, as released docs showed them."""

from epmoe.cli.compose import load_model

__all__ = ["load_model"]
