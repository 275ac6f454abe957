"""Learning curves: a panel per task, a line per experiment."""

import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from benchmark.common.cli import ToolError
from benchmark.common.run_directories import RETURN
from benchmark.common.tables import plain_text
from benchmark.report.scores import BINS, Scores, experiments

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
    "svg.fonttype": "none",  # text stays editable
    "svg.hashsalt": "briskrl",  # the same runs give the same file
    "text.parse_math": False,  # a $ in a name is a $
    "text.usetex": False,  # whatever the user's matplotlibrc says
}
MAX_COLUMNS = 4
MAX_PANELS_AT_FULL_DPI = 16
TITLE_CHARACTERS = 30  # per line
# In inches.
PANEL_WIDTH, PANEL_HEIGHT, MIN_WIDTH = 2.9, 2.4, 4.5
LEGEND_MARGIN, LEGEND_ROW_HEIGHT = 0.2, 0.2
LEGEND_HANDLE_WIDTH, CHARACTER_WIDTH = 0.6, 0.075


def mean_curve(xs: list[np.ndarray], ys: list[np.ndarray], stopped: list[bool]) -> tuple[np.ndarray, ...]:
    """x, mean and standard deviation over the range that every seed covers, so the seed count never changes.

    A run that stopped at its target keeps its last value from there on.
    """
    first = max(x[0] for x in xs)
    last = min((x[-1] for x, early in zip(xs, stopped) if not early), default=max(x[-1] for x in xs))
    grid = np.unique(np.concatenate(xs).clip(first, max(first, last)))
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


def caption(scores: Scores) -> str:
    groups = [[score for score in group if len(score.curve.steps)] for group in scores.values()]
    drawn, counts = [score for group in groups for score in group], [len(group) for group in groups if group] or [0]
    seeds = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else str(counts[0])
    points = f"each averaged in {BINS} bins" if any(score.curve.binned for score in drawn) else "at each kept policy"
    text = f"Mean ± standard deviation over {seeds} {'seed' if seeds == '1' else 'seeds'}, {points}."
    if any(score.run.stopped_early for score in drawn):
        text += " A star marks where a run reached its target and stopped. It keeps its last value from there on."
    return text


def panel_titles(scores: Scores, given: dict[str, str]) -> dict[str, str]:
    """By task. A title is given for a task, or for an environment's id."""
    env_ids = {task: group[0].run.args["env_id"] for (task, _), group in scores.items()}
    if unknown := sorted(given.keys() - env_ids.keys() - set(env_ids.values())):
        raise ToolError(f"--title names {unknown[0]!r}, but the environments are: {', '.join(env_ids)}")
    return {task: given.get(task, given.get(env_id, task)) for task, env_id in env_ids.items()}


def wrap_title(task: str) -> str:
    """A long id breaks after its module's name, and otherwise where the line is full."""
    lines = task.replace(":", ":\n", 1).split("\n") if len(task) > TITLE_CHARACTERS else [task]
    return "\n".join(textwrap.fill(line, TITLE_CHARACTERS) for line in lines)


def draw(scores: Scores, metric: str, against_time: bool, titles: dict[str, str] | None = None) -> Figure:
    tasks = list(dict.fromkeys(task for task, _ in scores))
    labels = experiments(scores)

    # The layout: one row of panels if they fit, or else about a square, above the legend.
    columns = len(tasks) if len(tasks) <= MAX_COLUMNS else min(MAX_COLUMNS, math.ceil(math.sqrt(len(tasks))))
    rows = math.ceil(len(tasks) / columns)
    width = max(MIN_WIDTH, PANEL_WIDTH * columns)
    label_width = LEGEND_HANDLE_WIDTH + CHARACTER_WIDTH * max(map(len, labels))
    legend_columns = max(1, min(len(labels), int(width / label_width)))
    height = PANEL_HEIGHT * rows + LEGEND_MARGIN + LEGEND_ROW_HEIGHT * math.ceil(len(labels) / legend_columns)
    figure = Figure(figsize=(width, height), layout="constrained")
    panels = {task: figure.add_subplot(rows, columns, number) for number, task in enumerate(tasks, 1)}

    # The curves.
    unit, unit_seconds = time_unit(max(score.run.wall_time for group in scores.values() for score in group))
    for (task, label), group in scores.items():
        if drawn := [score for score in group if len(score.curve.steps)]:
            xs = [score.curve.seconds / unit_seconds if against_time else score.curve.steps for score in drawn]
            ys, stopped = [score.curve.values for score in drawn], [score.run.stopped_early for score in drawn]
            x, mean, std = mean_curve(xs, ys, stopped)
            panel, style = panels[task], line_style(labels.index(label))
            panel.plot(x, mean, marker="o" if len(x) == 1 else None, **style)
            panel.fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.18, linewidth=0)
            if stars := [(own_x[-1], own_y[-1]) for own_x, own_y, early in zip(xs, ys, stopped) if early]:
                panel.plot(*zip(*stars), "*", color=style["color"], markersize=9, markeredgecolor="white", mew=0.4)

    # The axes and the legend.
    for index, (task, panel) in enumerate(panels.items()):
        panel.set_title(wrap_title(plain_text(titles[task] if titles else task)))
        panel.set_xlabel(f"training time ({unit})" if against_time else "steps")
        panel.set_xlim(left=0)
        panel.xaxis.set_major_locator(MaxNLocator(nbins=5, steps=[1, 2, 2.5, 5, 10]))
        if not against_time:
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        if index % columns == 0:
            panel.set_ylabel("episode return" if metric == RETURN else plain_text(metric))
    lines = [Line2D([], [], **line_style(number)) for number in range(len(labels))]
    # Before version 3.10, matplotlib drops a label that starts with an underscore.
    legend = figure.legend(
        lines, ["line"] * len(lines), loc="outside lower center", ncols=legend_columns, frameon=False
    )
    for text, label in zip(legend.get_texts(), labels):
        text.set_text(plain_text(label))
    return figure


def write_curves(scores: Scores, metric: str, titles: dict[str, str], out_dir: Path, suffix: str) -> None:
    (out_dir / f"curves{suffix}.txt").write_text(caption(scores) + "\n", encoding="utf-8")
    with matplotlib.rc_context(STYLE):
        for name, against_time in (("curves_steps", False), ("curves_time", True)):
            figure = draw(scores, metric, against_time, titles)
            dpi = 200 if len(figure.axes) <= MAX_PANELS_AT_FULL_DPI else 100
            figure.savefig(out_dir / f"{name}{suffix}.png", dpi=dpi)
            figure.set_layout_engine("none")  # the layout is the slow part, and it is done
            figure.savefig(out_dir / f"{name}{suffix}.pdf", metadata={"CreationDate": None})
            figure.savefig(out_dir / f"{name}{suffix}.svg", metadata={"Date": None})
