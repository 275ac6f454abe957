"""Learning curves: a panel per task, a line per experiment."""

import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from benchmark.common.run_directories import RETURN
from benchmark.common.tables import plain_text
from benchmark.report.scores import BINS, Scores

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's palette
DASHES = ["-", "--", ":", "-."]
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a $ in a name is a $
    "text.usetex": False,  # whatever the user's matplotlibrc says
}
GRID_POINTS = 4 * BINS
MAX_COLUMNS = 4
MAX_PANELS_AT_FULL_DPI = 16
TITLE_CHARACTERS = 30  # per line
# In inches.
PANEL_WIDTH, PANEL_HEIGHT, MIN_WIDTH = 2.9, 2.4, 4.5
LEGEND_TITLE_HEIGHT, LEGEND_ROW_HEIGHT = 0.4, 0.2
LEGEND_HANDLE_WIDTH, CHARACTER_WIDTH = 0.6, 0.075


def mean_curve(xs: list[np.ndarray], ys: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, mean and standard deviation over the range that every seed covers, so the seed count never changes."""
    first, last = max(x[0] for x in xs), min(x[-1] for x in xs)
    shared = all(np.array_equal(x, xs[0]) for x in xs)
    grid = xs[0] if shared else np.unique(np.linspace(first, max(first, last), GRID_POINTS))
    values = np.array([np.interp(grid, x, y) for x, y in zip(xs, ys)])
    std = values.std(axis=0, ddof=1) if len(values) > 1 else np.zeros_like(grid)
    return grid, values.mean(axis=0), std


def time_unit(longest_seconds: float) -> tuple[str, int]:
    """Its name, and its length in seconds."""
    if longest_seconds > 10_000:
        return "hours", 3600
    if longest_seconds > 180:
        return "minutes", 60
    return "seconds", 1


def line_style(number: int) -> dict[str, Any]:
    """Every colour in turn, and then again with other dashes."""
    turn, colour = divmod(number, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": DASHES[turn % len(DASHES)]}


def describe_method(seed_counts: set[int], binned: bool) -> str:
    fewest, most = min(seed_counts), max(seed_counts)
    seeds = f"{fewest} to {most}" if fewest < most else str(most)
    points = f"each averaged in {BINS} bins" if binned else "at each kept policy"
    return f"Mean ± standard deviation over {seeds} {'seed' if most == 1 else 'seeds'}, {points}"


def wrap_title(task: str) -> str:
    """A long id breaks after its module's name, and otherwise where the line is full."""
    lines = task.replace(":", ":\n", 1).split("\n") if len(task) > TITLE_CHARACTERS else [task]
    return "\n".join(textwrap.fill(line, TITLE_CHARACTERS) for line in lines)


def draw(scores: Scores, metric: str, against_time: bool) -> Figure:
    tasks = list(dict.fromkeys(task for task, _ in scores))
    labels = sorted({label for _, label in scores})

    # The layout: one row of panels if they fit, or else about a square, above the legend.
    columns = len(tasks) if len(tasks) <= MAX_COLUMNS else min(MAX_COLUMNS, math.ceil(math.sqrt(len(tasks))))
    rows = math.ceil(len(tasks) / columns)
    width = max(MIN_WIDTH, PANEL_WIDTH * columns)
    label_width = LEGEND_HANDLE_WIDTH + CHARACTER_WIDTH * max(map(len, labels))
    legend_columns = max(1, min(len(labels), int(width / label_width)))
    height = PANEL_HEIGHT * rows + LEGEND_TITLE_HEIGHT + LEGEND_ROW_HEIGHT * math.ceil(len(labels) / legend_columns)
    figure = Figure(figsize=(width, height), layout="constrained")
    panels = {task: figure.add_subplot(rows, columns, number) for number, task in enumerate(tasks, 1)}

    # The curves.
    unit, unit_seconds = time_unit(max(score.run.wall_time for group in scores.values() for score in group))
    binned = any(score.curve.binned for group in scores.values() for score in group)
    lines, seed_counts = {}, set()
    for (task, label), group in scores.items():
        curves = [score.curve for score in group if len(score.curve.steps)]
        if not curves:
            continue
        xs = [curve.seconds / unit_seconds if against_time else curve.steps for curve in curves]
        x, mean, std = mean_curve(xs, [curve.values for curve in curves])
        style = line_style(labels.index(label))
        [lines[label]] = panels[task].plot(x, mean, marker="o" if len(x) == 1 else None, **style)
        panels[task].fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.18, linewidth=0)
        seed_counts.add(len(curves))

    # The axes and the legend.
    for index, (task, panel) in enumerate(panels.items()):
        panel.set_title(wrap_title(plain_text(task)))
        panel.set_xlabel(f"training time ({unit})" if against_time else "steps")
        panel.set_xlim(left=0)
        panel.xaxis.set_major_locator(MaxNLocator(nbins=5, steps=[1, 2, 2.5, 5, 10]))
        if not against_time:
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        if index % columns == 0:
            panel.set_ylabel("episode return" if metric == RETURN else plain_text(metric))
    if lines:
        legend = figure.legend(
            list(lines.values()),
            ["line"] * len(lines),  # before version 3.10, matplotlib drops a label that starts with an underscore
            loc="outside lower center",
            ncols=legend_columns,
            frameon=False,
            title=describe_method(seed_counts, binned),
            title_fontsize=8,
        )
        for text, label in zip(legend.get_texts(), lines):
            text.set_text(plain_text(label))
    return figure


def write_curves(scores: Scores, metric: str, out_dir: Path, suffix: str) -> None:
    with matplotlib.rc_context(STYLE):
        for name, against_time in (("curves_steps", False), ("curves_time", True)):
            figure = draw(scores, metric, against_time)
            dpi = 200 if len(figure.axes) <= MAX_PANELS_AT_FULL_DPI else 100
            figure.savefig(out_dir / f"{name}{suffix}.png", dpi=dpi)
            figure.set_layout_engine("none")  # the layout is the slow part, and it is done
            figure.savefig(out_dir / f"{name}{suffix}.pdf", metadata={"CreationDate": None})
