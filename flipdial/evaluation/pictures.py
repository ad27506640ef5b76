"""The report's charts and photos, as data URIs."""

import io
from collections.abc import Sequence

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from flipdial.data.images import Photo, open_image
from flipdial.evaluation.page import data_uri

THUMBNAIL = (360, 360)
# Okabe and Ito's colours, which stay distinct for colour-blind readers.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "flipdial", "font.size": 9, "text.parse_math": False}

Line = tuple[Sequence[float], Sequence[float]]


def line_chart(
    lines: dict[str, Line], across: str, up: str, intervals: dict[str, Sequence[Sequence[float]]] | None = None
) -> str:
    """intervals: each point's lower and upper bound, for the lines that have them."""
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.8, 2.6), layout="constrained")
        axes = figure.subplots()
        drawn = [
            axes.plot(
                *line, ".--" if name.startswith(("baseline", "random")) else ".-", color=COLOURS[index % len(COLOURS)]
            )[0]
            for index, (name, line) in enumerate(lines.items())
        ]
        for (name, (steps, _)), line in zip(lines.items(), drawn, strict=True):
            if intervals and name in intervals:
                low, high = zip(*intervals[name], strict=True)
                axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.15, lw=0)
        axes.set(xlabel=across, ylabel=up)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        figure.legend(drawn, lines, loc="outside upper center", ncols=2, frameon=False)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return data_uri("image/svg+xml", svg.getvalue())


def thumbnail(photo: Photo, size: tuple[int, int] = THUMBNAIL) -> str:
    image = open_image(photo)
    image.thumbnail(size)
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return data_uri("image/jpeg", jpeg.getvalue())
