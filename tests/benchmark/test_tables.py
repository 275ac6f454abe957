"""Tables keep numbers as numbers and text as text."""

import csv
import io

import pytest
from hypothesis import example, given, strategies as st
from markdown_it import MarkdownIt

from benchmark.common.tables import (
    MeanAndStd,
    MedianAndRange,
    Number,
    Table,
    latex_text,
    markdown_text,
    plain_text,
    round_significant,
)


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        (MeanAndStd([1000, 2000, 3000]), "2000 ± 1000"),
        (MeanAndStd([-0.01, -0.03]), "-0.02000 ± 0.01414"),
        (MeanAndStd([0, 0]), "0.000 ± 0.000"),
        (MeanAndStd([123456]), "123456"),
        (MeanAndStd([1, None, 3]), "2.000 ± 1.414 (n=2)"),
        (MeanAndStd([None, 12]), "12.00 (n=1)"),
        (MeanAndStd([None]), "n/a"),
        (MedianAndRange([9, 1, 2], ".1f"), "2.0 (1.0 to 9.0)"),
        (Number(0.256, ".0%"), "26%"),
        (Number(None, ".1f"), "n/a"),
    ],
)
def test_how_numbers_are_shown(entry, text):
    assert str(entry) == text


def test_a_csv_holds_bare_numbers():
    rows = [
        [MeanAndStd([-1, None, -3]), MeanAndStd([None, 12]), -1e-9],
        [MeanAndStd([5]), MeanAndStd([None]), None],
    ]
    assert Table(["a", "b", "c"], rows).csv().splitlines() == [
        "a,a std,b,c",
        "-2.000,1.414,12.00,-1e-09",
        "5.000,,n/a,",
    ]


def test_text_that_looks_like_a_number_stays_text():
    table = Table(["name", "score"], [["1 ± 2", 10], ["-5", Number(-5, ".0f")]])
    assert table.csv().splitlines() == ["name,score", "1 ± 2,10", "'-5,-5"]
    assert table.markdown().splitlines()[1:] == ["|:-------|--------:|", "| 1 ± 2  |      10 |", "| -5     |      -5 |"]
    assert r"\begin{tabular}{lr}" in table.latex() and table.latex().count("rule\n") == 3


@given(st.floats(-1e12, 1e12, allow_subnormal=False), st.integers(1, 7))
def test_rounding_to_significant_digits_agrees_with_printing_them(value, digits):
    assert round_significant(value, digits) == float(f"{value:.{digits}g}")


@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])))
def test_any_text_keeps_the_shape_of_a_table(text):
    table = Table(["name", "n"], [["x" + text, 1]])
    assert list(csv.reader(io.StringIO(table.csv(), newline=""))) == [["name", "n"], ["x" + text, "1"]]
    row = table.markdown().split("\n")[2]
    assert row.replace("\\\\", "").replace("\\|", "").count("|") == 3


@given(st.text("_*&;#[]()<>!`~\\|: a1é", max_size=12))
@example("__base__")
@example("a&amp;b")
@example("&#65;")
@example("_a_ b__c")
def test_markdown_shows_text_as_it_was_written(text):
    [line] = MarkdownIt("commonmark").enable("strikethrough").parseInline(markdown_text(text))
    assert {token.type for token in line.children} <= {"text"}
    assert "".join(token.content for token in line.children) == plain_text(text)


def test_what_latex_or_a_terminal_would_change_stays_text():
    assert latex_text("__a&amp;b --x ?`") == r"\_\_a\&amp;b -{}-x ?\textasciigrave{}"
    assert plain_text("\x1b[2Jé") == r"\x1b[2Jé"
    assert markdown_text("ppo_continuous R&D") == "ppo_continuous R&D"
