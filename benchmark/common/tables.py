"""A table, written as Markdown, LaTeX or CSV. Numbers stay numbers until then, and text stays text in each format."""

import csv
import io
import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tabulate import tabulate

NOT_AVAILABLE = "n/a"
SIGNIFICANT_DIGITS = 4  # of a mean
MAX_DECIMALS = 8
FORMULA_STARTS = ("=", "+", "-", "@")  # a spreadsheet would run text that starts with one of these
LATEX_ESCAPES = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",  # the default font encoding has no upright one
    "±": r"$\pm$",
}
LATEX_TABLE = r"""\begin{table}
\centering\footnotesize
\caption{%s}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
%s}
\end{table}
"""
MARKDOWN_SYNTAX = re.compile(
    r"""[\\|*`<$~]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore, unless it has a letter or digit on both sides
    | &(?=\#?\w+;)                # an entity
    | \](?=[(:])                  # a link, or its definition
    """,
    re.VERBOSE,
)


@dataclass
class Number:
    """A value and the format to show it in, such as ".1f". None is a value that could not be measured."""

    value: float | None
    format: str

    def __str__(self) -> str:
        return NOT_AVAILABLE if self.value is None else format(self.value, self.format)


@dataclass
class MeanAndStd:
    """Shown as `mean ± standard deviation`, with the count if some of the values are missing."""

    values: Sequence[float | None]

    @property
    def known(self) -> list[float]:
        return [value for value in self.values if value is not None]

    @property
    def format(self) -> str:
        largest = max(map(abs, self.known), default=0) or 1
        return f".{min(max(decimals_for(largest, SIGNIFICANT_DIGITS), 0), MAX_DECIMALS)}f"

    @property
    def mean(self) -> Number:
        return Number(statistics.fmean(self.known) if self.known else None, self.format)

    @property
    def std(self) -> Number | None:
        return Number(statistics.stdev(self.known), self.format) if len(self.known) > 1 else None

    def __str__(self) -> str:
        text = f"{self.mean} ± {self.std}" if self.std else str(self.mean)
        if 0 < len(self.known) < len(self.values):
            text += f" (n={len(self.known)})"
        return text


@dataclass
class MedianAndRange:
    """Shown as `median (lowest to highest)`."""

    values: Sequence[float]
    format: str

    def __str__(self) -> str:
        median, low, high = statistics.median(self.values), min(self.values), max(self.values)
        return f"{median:{self.format}} ({low:{self.format}} to {high:{self.format}})"


Entry = str | int | float | Number | MeanAndStd | MedianAndRange | None  # None is left blank


def decimals_for(value: float, significant_digits: int) -> int:
    return significant_digits - 1 - math.floor(math.log10(abs(value)))


def round_significant(value: float | None, digits: int) -> float | None:
    if value is None:
        return None
    return round(float(value), decimals_for(value or 1, digits))


def plain_text(entry: Entry) -> str:
    """On one line, and with control characters spelled out, since a terminal would obey them."""
    line = "" if entry is None else " ".join(str(entry).split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def markdown_text(entry: Entry) -> str:
    """An underscore inside a word means nothing in Markdown, so ppo_continuous stays readable."""
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", plain_text(entry))


def latex_text(entry: Entry) -> str:
    text = "".join(LATEX_ESCAPES.get(char, char) for char in plain_text(entry))
    text = re.sub(r"([-',])(?=\1)", r"\1{}", text)  # a pair would become a dash or a quotation mark
    return re.sub(r"^-(?=\d)", "$-$", text)  # a minus sign, not a hyphen


def csv_text(entry: Entry) -> str:
    if isinstance(entry, str):
        return f"'{entry}" if entry.lstrip().startswith(FORMULA_STARTS) else entry
    return plain_text(entry)


@dataclass
class Table:
    header: list[str]
    rows: list[list[Entry]] = field(default_factory=list)
    caption: str = ""

    def lay_out(self, style: str, escape: Callable[[Entry], str]) -> str:
        """A column that holds any text is aligned to the left."""
        aligns = ["left" if any(isinstance(entry, str) for entry in column) else "right" for column in zip(*self.rows)]
        rows = [[escape(entry) for entry in row] for row in self.rows]
        return tabulate(rows, [*map(escape, self.header)], style, colalign=aligns, disable_numparse=True)

    def markdown(self) -> str:
        """Padded, so that it also reads well in a terminal."""
        return f"{self.lay_out('pipe', markdown_text)}\n\n{markdown_text(self.caption)}".rstrip() + "\n"

    def latex(self) -> str:
        """A table environment, for the booktabs and graphicx packages. It shrinks if wider than the text."""
        tabular = self.lay_out("latex_raw", latex_text)  # tabulate's own escapes would miss some characters
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            tabular = tabular.replace(r"\hline", rule, 1)
        return LATEX_TABLE % (latex_text(self.caption), tabular)

    def csv(self) -> str:
        """Standard deviations get a column of their own, beside their means."""
        columns: list[list[Entry]] = []
        for index, name in enumerate(self.header):
            entries = [row[index] for row in self.rows]
            columns.append([name, *(entry.mean if isinstance(entry, MeanAndStd) else entry for entry in entries)])
            deviations = [entry.std if isinstance(entry, MeanAndStd) else None for entry in entries]
            if any(deviations):
                columns.append([f"{name} std", *deviations])
        text = io.StringIO()
        csv.writer(text, lineterminator="\r\n").writerows(map(csv_text, row) for row in zip(*columns))
        return text.getvalue()
