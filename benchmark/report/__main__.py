"""The command line of benchmark.report."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, UseAppendAction, arg

from benchmark.common.cli import ToolError, parse_flags, require, run_tool
from benchmark.common.kept_policies import EVAL_RETURN
from benchmark.common.run_directories import RETURN, find_run_dirs
from benchmark.common.tables import Table, markdown_text
from benchmark.report.references import ReferenceFlag, parse_references
from benchmark.report.score_tables import curve_table, score_table, seed_table
from benchmark.report.scores import collect_scores

Renamings = Annotated[UseAppendAction[list[tuple[str, str]]], arg(metavar="NAME TEXT")]


@dataclass
class Flags:
    """Score tables, statistics and learning curves, from run directories alone.

    python -m benchmark.report runs/benchmark

    python -m benchmark.report runs/a runs/b --metric eval/success_rate --label runs/a Ours --out-dir paper
    """

    dirs: Positional[list[Path]]  # run directories, or folders that hold them at any depth
    out_dir: Path | None = None  # where the files go; if unset, the first folder
    metric: str = RETURN  # what to score and plot
    lower_is_better: bool | None = None  # if unset, when the metric's name ends in loss, cost or error
    reference: ReferenceFlag = field(default_factory=list)  # the scores that count as 0 and 1 on an environment
    label: Renamings = field(default_factory=list)  # what to call an experiment, given by its name or its folder
    order: list[str] = field(default_factory=list)  # the experiments to put first, by label, name or folder
    title: Renamings = field(default_factory=list)  # the title of an environment's panel
    ylabel: str | None = None  # what to call the metric in the figures


def write_table(table: Table, out_dir: Path, name: str, notes: list[str]) -> None:
    """In every format, with the notes below the Markdown."""
    bullets = "\n" * bool(notes) + "".join(f"- {markdown_text(note)}\n" for note in notes)
    for extension, text in {"md": table.markdown() + bullets, "tex": table.latex(), "csv": table.csv()}.items():
        path = out_dir / f"{name}.{extension}"
        if table.rows:
            path.write_bytes(text.encode())
        else:  # one from an earlier report would pass for this report's
            path.unlink(missing_ok=True)


def main(argv: list[str]) -> int:
    args = parse_flags(Flags, argv, "report")
    if not args.dirs:
        raise ToolError("give a folder of runs, such as runs/benchmark, before the flags.")
    references = parse_references(args.reference)
    require("the report", "matplotlib", "scipy")
    from benchmark.report import comparisons, plots

    scores, notes = collect_scores(find_run_dirs(args.dirs), args.metric, args.label, args.order)
    if not scores:
        raise ToolError("\n".join(["there is no finished run to report. Check the path, or finish one.", *notes]))
    titles = plots.panel_titles(scores, dict(args.title))
    lower = args.lower_is_better
    if lower is None:
        lower = bool(re.search(r"(?<![a-z])(loss|cost|error)$", args.metric.lower()))
    is_return = args.metric in (RETURN, EVAL_RETURN)
    tables = {"scores": score_table(scores, args.metric, published=True)}
    tables["scores"].caption += f" Lower {args.metric} is better." * lower
    tables["iqm"], iqm_notes = comparisons.iqm_table(scores, references, use_built_in=is_return)
    tables["improvement"] = comparisons.improvement_table(scores, lower)
    if is_return:
        names = ["human_normalised", "human_normalised_mean"]
        tables.update(zip(names, comparisons.human_normalised_tables(scores, args.metric)))
    notes += iqm_notes

    out_dir = args.out_dir or args.dirs[0]
    out_dir.mkdir(parents=True, exist_ok=True)
    suffix = "" if args.metric == RETURN else "_" + re.sub(r"\W+", "_", args.metric)
    for name, table in tables.items():
        if table.rows:
            print(table.markdown())
        write_table(table, out_dir, name + suffix, notes if name == "scores" else [])
    (out_dir / f"seeds{suffix}.csv").write_bytes(seed_table(scores, args.metric).csv().encode())
    (out_dir / f"curves{suffix}.csv").write_bytes(curve_table(scores, args.metric).csv().encode())
    plots.write_curves(scores, args.ylabel or args.metric, titles, out_dir, suffix)
    print(*notes, f"Tables and figures are in {out_dir}", sep="\n")
    return 0


if __name__ == "__main__":
    run_tool(main)
