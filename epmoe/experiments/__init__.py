"""Import paths that released docs showed. The code is in `epmoe.cli`."""
