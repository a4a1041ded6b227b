"""Progress bars, and printing beside them."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(total: int, unit: str, *, shown: bool = True, delay: float = 0) -> Any:
    """On standard error, and only if that is a terminal."""
    return tqdm(
        total=total,
        unit=unit,
        leave=False,
        delay=delay,
        disable=None if shown else True,
        dynamic_ncols=True,
    )


def say(text: str = "", *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    with tqdm.external_write_mode(stream):
        print(text, file=stream, flush=True)
