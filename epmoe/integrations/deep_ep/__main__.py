"""Prints the folder that, first on PYTHONPATH, makes `import deep_ep` resolve to epmoe."""

from pathlib import Path

print(Path(__file__).resolve().parent / "alias")
