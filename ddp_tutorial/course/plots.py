"""Pictures that several lessons draw. A rank has the same colour in all of them."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import torch
from IPython.display import Image, display
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's palette, which colour-blind readers can tell apart.
RANK_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    # Lines that are not ranks stay out of the ranks' colours.
    "axes.prop_cycle": plt.cycler(  # type: ignore[attr-defined]
        color=["#222222", "#882255", "#777777", "#332288"], linestyle=["-", "--", "-.", ":"]
    ),
}


def rank_colour(rank: int) -> str:
    return RANK_COLOURS[rank % len(RANK_COLOURS)]


def figure(
    columns: int = 1, *, rows: int = 1, size: tuple[float, float] = (7, 3), **kw: Any
) -> Any:
    """The axes of a new figure in the course's style."""
    plt.rcParams.update(STYLE)
    return plt.subplots(rows, columns, figsize=size, **kw)[1]


def show(alt: str) -> None:
    """Display the figure on white, so that it suits a dark theme too. `alt` describes it."""
    drawing, png = plt.gcf(), io.BytesIO()
    drawing.savefig(png, format="png", dpi=200, facecolor="white")
    plt.close(drawing)
    width = round(drawing.get_figwidth() * 100)
    display(Image(png.getvalue(), width=width, metadata={"alt": alt}))  # IPython 7 has no alt=.


def curves(
    series: dict[str, Sequence[float]], *, x: str, y: str, ax: Axes | None = None, log: bool = False
) -> Axes:
    """One line for each entry. An entry named "rank N" gets that rank's colour."""
    ax = ax or figure()
    for name, values in series.items():
        rank = name.removeprefix("rank ")
        look: Any = {"color": rank_colour(int(rank)), "linestyle": "-"} if rank.isdecimal() else {}
        ax.plot(values, label=name, **look)
    ax.set(xlabel=x, ylabel=y, yscale="log" if log else "linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(series) > 1:
        ax.legend()
    return ax


def rank_rows(
    rows: Sequence[Any], title: str = "", *, ax: Axes | None = None, marked: Any = ()
) -> Axes:
    """Each rank's values as a row of boxes. `marked` lists the (rank, position)s to outline."""
    ax = ax or figure(size=(7, 0.5 + 0.42 * len(rows)))
    lists = [torch.as_tensor([] if row is None else row).flatten().tolist() for row in rows]
    for rank, values in enumerate(lists):
        fill = to_rgba(rank_colour(rank), 0.35)
        for position, value in enumerate(values):
            edge = "black" if (rank, position) in marked else "none"
            ax.add_patch(Rectangle((position, rank - 0.4), 0.92, 0.8, fc=fill, ec=edge, lw=2))
            ax.text(position + 0.46, rank, f"{value:g}", ha="center", va="center")
    ax.set(xlim=(-0.1, max(1, *map(len, lists))), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    ax.set_yticks(range(len(rows)), [f"rank {rank}" for rank in range(len(rows))])
    ax.set_title(title, loc="left")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax


def nodes(places: Sequence[dict[str, int]]) -> Axes:
    """A job as boxes in boxes, from each process's node, rank and local_rank."""
    count = 1 + max(place["node"] for place in places)
    width = 1.4 + max(place["local_rank"] for place in places)
    ax = figure(size=(min(9.0, 1.5 * width * count), 1.8))
    for node in range(count):
        ax.add_patch(Rectangle((node * width, 0), width - 0.2, 1, fc="#f4f4f4", ec="#777777"))
        ax.text(node * width + 0.15, 0.85, f"node {node}", va="center", weight="bold")
    for place in places:
        left = place["node"] * width + 0.15 + place["local_rank"]
        ax.add_patch(Rectangle((left, 0.1), 0.9, 0.6, fc=to_rgba(rank_colour(place["rank"]), 0.35)))
        words = f"rank {place['rank']}\nlocal rank {place['local_rank']}"
        ax.text(left + 0.45, 0.4, words, ha="center", va="center")
    ax.set(xlim=(-0.05, count * width), ylim=(-0.05, 1.05), title=f"world size {len(places)}")
    ax.axis("off")
    return ax


def pictures(images: Sequence[torch.Tensor], captions: Sequence[str]) -> None:
    for ax, image, caption in zip(figure(len(images), size=(8, 1.5)), images, captions):
        ax.imshow(image[0], cmap="gray_r")
        ax.set_title(caption)
        ax.axis("off")


def canvas(width: float, height: float) -> Axes:
    """An empty figure for a diagram. Its units are inches, from the lower left corner."""
    ax = figure(size=(width, height))
    ax.set(xlim=(0, width), ylim=(0, height))
    ax.axis("off")
    return ax


def box(
    ax: Axes,
    corner: tuple[float, float],
    size: tuple[float, float],
    text: str = "",
    *,
    rank: int | None = None,
    title: str = "",
) -> None:
    """A box with `text` in its middle, in a rank's colour. With a `title`, a frame for others."""
    (left, bottom), (width, height) = corner, size
    fill: Any = "#f4f4f4" if title else "white"
    if rank is not None:
        fill = to_rgba(rank_colour(rank), 0.35)
    ax.add_patch(Rectangle(corner, width, height, fc=fill, ec="#777777"))
    ax.text(left + width / 2, bottom + height / 2, text, ha="center", va="center")
    ax.text(left + 0.1, bottom + height - 0.1, title, va="top", weight="bold")


def arrow(
    ax: Axes,
    start: tuple[float, float],
    end: tuple[float, float],
    text: str = "",
    *,
    both_ways: bool = False,
    dashed: bool = False,
) -> None:
    """An arrow, with `text` just above its middle, or beside it if the arrow is steep."""
    look = {"arrowstyle": "<->" if both_ways else "->", "linestyle": "--" if dashed else "-"}
    ax.annotate("", end, start, arrowprops=look | {"shrinkA": 1, "shrinkB": 1, "linewidth": 1.2})
    x, y = (start[0] + end[0]) / 2, (start[1] + end[1]) / 2
    if abs(end[1] - start[1]) > abs(end[0] - start[0]):
        ax.text(x + 0.08, y, text, va="center")
    else:
        ax.text(x, y + 0.06, text, ha="center", va="bottom")
