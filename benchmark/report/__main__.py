"""Score tables, statistics and learning curves, from run directories alone.

python -m benchmark.report runs/benchmark
python -m benchmark.report runs/ours runs/theirs --metric charts/average_reward --out-dir paper
"""

import re
from pathlib import Path

from benchmark.common.cli import ToolError, make_parser, run_tool
from benchmark.common.kept_policies import EVAL_RETURN
from benchmark.common.run_directories import RETURN, find_run_dirs
from benchmark.common.tables import Table, markdown_text
from benchmark.report.references import add_reference_flag, parse_references
from benchmark.report.score_tables import curve_table, score_table, seed_table
from benchmark.report.scores import collect_scores


def write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="")


def write_table(table: Table, out_dir: Path, name: str, notes: list[str]) -> None:
    """In every format, with the notes below the Markdown."""
    markdown = table.markdown()
    if notes:
        markdown += "\n" + "".join(f"- {markdown_text(note)}\n" for note in notes)
    for extension, text in {"md": markdown, "tex": table.latex(), "csv": table.csv()}.items():
        path = out_dir / f"{name}.{extension}"
        if table.rows:
            write_text(path, text)
        else:  # one from an earlier report would pass for this report's
            path.unlink(missing_ok=True)


def main(argv: list[str]) -> int:
    parser = make_parser("report", __doc__)
    add = parser.add_argument
    add("dirs", nargs="+", type=Path, metavar="DIR", help="run directories, or folders that hold them at any depth")
    add("--out-dir", type=Path, help="where the files go (default: the first DIR)")
    add("--metric", default=RETURN, help=f"what to score and plot (default: {RETURN})")
    add_reference_flag(parser)
    args = parser.parse_args(argv)
    references = parse_references(args.reference)
    try:
        from benchmark.report.comparisons import human_normalised_tables, improvement_table, iqm_table
        from benchmark.report.plots import write_curves
    except ModuleNotFoundError as error:
        raise ToolError(f"the report needs {error.name}. Install it: pip install matplotlib scipy") from error

    scores, notes = collect_scores(find_run_dirs(args.dirs), args.metric)
    if not scores:
        raise ToolError("\n".join(["there is no finished run to report. Check the path, or finish one.", *notes]))
    is_return = args.metric in (RETURN, EVAL_RETURN)
    iqm, iqm_notes = iqm_table(scores, references, use_built_in=is_return)
    notes += iqm_notes
    tables = {
        "scores": score_table(scores, args.metric, published=True),
        "iqm": iqm,
        "improvement": improvement_table(scores),
    }
    if is_return:
        tables["human_normalised"], tables["human_normalised_mean"] = human_normalised_tables(scores, args.metric)

    out_dir = args.out_dir or args.dirs[0]
    out_dir.mkdir(parents=True, exist_ok=True)
    suffix = "" if args.metric == RETURN else "_" + re.sub(r"\W+", "_", args.metric)
    for name, table in tables.items():
        if table.rows:
            print(table.markdown())
        write_table(table, out_dir, name + suffix, notes if name == "scores" else [])
    write_text(out_dir / f"seeds{suffix}.csv", seed_table(scores, args.metric).csv())
    write_text(out_dir / f"curves{suffix}.csv", curve_table(scores, args.metric).csv())
    write_curves(scores, args.metric, out_dir, suffix)
    print(*notes, f"Tables and figures are in {out_dir}", sep="\n")
    return 0


if __name__ == "__main__":
    run_tool(main)
