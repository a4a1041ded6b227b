"""The `epmoe` command. Nothing in this package is public API."""
