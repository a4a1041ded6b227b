"""What the figures share. No pyplot: it would keep figures alive and look for a screen."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from PIL import Image

WIDTH = 9.6  # inches
# Okabe and Ito's colours, which stay distinct with colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")
GREY = "#6b7280"
SHARED = "ranks shared one GPU: not multi-GPU times"
_DPI = 150
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name may hold dollar signs
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The page spells out every name, also in scripts that the figures' font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def png(figure: Figure) -> bytes:
    """With a palette, which makes it a third of the size."""
    figure.set_dpi(_DPI)
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    file = io.BytesIO()
    Image.frombytes("RGBA", size, pixels).convert("RGB").quantize().save(file, "png")
    return file.getvalue()


def fit(text: str, width: int, lines: int = 1) -> str:
    """Users' text, cut to a size that leaves room for the plot."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    kept = textwrap.wrap(text, width, break_on_hyphens=False)
    if len(kept) > lines:
        kept[lines - 1 :] = [" ".join(kept[lines - 1 :])[: width - 1] + "…"]
    return "\n".join(kept)


def number(value: float | None) -> str:
    if value is None:
        return "–"
    if 0 < value < 0.01:
        return "<0.01"
    return f"{value:,.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def latency_axes(axes: Axes, tokens: Iterable[int]) -> None:
    """Logarithmic axes, with a tick at each batch size that was measured."""
    counts = sorted(set(tokens))
    axes.set(xscale="log", yscale="log", xlabel="tokens on each rank", ylabel="µs")
    axes.set_xticks(counts, [str(count) for count in counts])
    axes.set_xlim(counts[0] / 1.6, counts[-1] * 1.6)
    low, high = axes.get_ylim()
    low, high = axes.set_ylim(min(low, high / 3), high)  # or a small change would look large
    steps = (1,) if high > 200 * low else (1, 2, 5) if high > 6 * low else range(1, 10)
    axes.yaxis.set_major_locator(LogLocator(subs=tuple(steps)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())
    axes.grid()
