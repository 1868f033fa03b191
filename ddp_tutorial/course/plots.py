"""Figures that several lessons draw. A rank has the same colour in all of them."""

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
    # Lines that do not represent a rank use colours outside RANK_COLOURS.
    "axes.prop_cycle": plt.cycler(  # type: ignore[attr-defined]
        color=["#222222", "#882255", "#777777", "#332288"], linestyle=["-", "--", "-.", ":"]
    ),
}


def rank_colour(rank: int) -> str:
    return RANK_COLOURS[rank % len(RANK_COLOURS)]


def figure(
    columns: int = 1, *, rows: int = 1, size: tuple[float, float] = (7, 3), **kwargs: Any
) -> Any:
    """Create a figure in the course's style, and return its axes."""
    plt.rcParams.update(STYLE)
    return plt.subplots(rows, columns, figsize=size, **kwargs)[1]


def show(alt: str) -> None:
    """Display the figure on white, so that it suits a dark theme too. `alt` describes it."""
    fig = plt.gcf()
    png = io.BytesIO()
    fig.savefig(png, format="png", dpi=200, facecolor="white")
    plt.close(fig)
    width = round(fig.get_figwidth() * 100)
    display(Image(png.getvalue(), width=width, metadata={"alt": alt}))  # IPython 7 has no alt=.


def curves(
    series: dict[str, Sequence[float]], *, x: str, y: str, ax: Axes | None = None, log: bool = False
) -> Axes:
    """Plot one line per entry. An entry named "rank N" gets that rank's colour."""
    ax = ax or figure()
    for name, values in series.items():
        rank = name.removeprefix("rank ")
        style: Any = {"color": rank_colour(int(rank)), "linestyle": "-"} if rank.isdecimal() else {}
        ax.plot(values, label=name, **style)
    ax.set(xlabel=x, ylabel=y, yscale="log" if log else "linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(series) > 1:
        ax.legend()
    return ax


def rank_rows(
    rows: Sequence[Any], title: str = "", *, ax: Axes | None = None, marked: Any = ()
) -> Axes:
    """Draw each rank's values as a row of boxes. Outline the (rank, position) pairs in `marked`."""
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


def nodes(processes: Sequence[dict[str, int]]) -> Axes:
    """Draw a job's nodes and ranks. Each process is a dict with node, rank and local_rank."""
    count = 1 + max(process["node"] for process in processes)
    width = 1.4 + max(process["local_rank"] for process in processes)
    ax = figure(size=(min(9.0, 1.5 * width * count), 1.8))
    for node in range(count):
        ax.add_patch(Rectangle((node * width, 0), width - 0.2, 1, fc="#f4f4f4", ec="#777777"))
        ax.text(node * width + 0.15, 0.85, f"node {node}", va="center", weight="bold")
    for process in processes:
        left = process["node"] * width + 0.15 + process["local_rank"]
        ax.add_patch(
            Rectangle((left, 0.1), 0.9, 0.6, fc=to_rgba(rank_colour(process["rank"]), 0.35))
        )
        label = f"rank {process['rank']}\nlocal rank {process['local_rank']}"
        ax.text(left + 0.45, 0.4, label, ha="center", va="center")
    ax.set(xlim=(-0.05, count * width), ylim=(-0.05, 1.05), title=f"world size {len(processes)}")
    ax.axis("off")
    return ax


def pictures(images: Sequence[torch.Tensor], captions: Sequence[str]) -> None:
    """Draw greyscale images in a row."""
    for ax, image, caption in zip(figure(len(images), size=(8, 1.5)), images, captions):
        ax.imshow(image[0], cmap="gray_r")
        ax.set_title(caption)
        ax.axis("off")


def canvas(width: float, height: float) -> Axes:
    """Create an empty figure for a diagram. Its units are inches, from the lower left corner."""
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
    """Draw a box with centred `text`, in the colour of `rank`. A `title` makes it a grey frame."""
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
    """Draw an arrow, with `text` just above its middle, or beside it if the arrow is steep."""
    style = {"arrowstyle": "<->" if both_ways else "->", "linestyle": "--" if dashed else "-"}
    ax.annotate("", end, start, arrowprops=style | {"shrinkA": 1, "shrinkB": 1, "linewidth": 1.2})
    x, y = (start[0] + end[0]) / 2, (start[1] + end[1]) / 2
    if abs(end[1] - start[1]) > abs(end[0] - start[0]):
        ax.text(x + 0.08, y, text, va="center")
    else:
        ax.text(x, y + 0.06, text, ha="center", va="bottom")
