"""The search space as it is typed: FLAG=LOW:HIGH, FLAG=LOW:HIGH:log or FLAG=A,B,C."""

import difflib
import json
import math
import re
from typing import Any, NamedTuple

from benchmark.common.cli import ToolError, as_flag
from benchmark.common.tables import decimals_for

FORMS = "Write FLAG=LOW:HIGH, FLAG=LOW:HIGH:log or FLAG=A,B,C."
SIGNIFICANT_DIGITS = 3  # as many as a noisy score can tell apart


class Range(NamedTuple):
    low: float
    high: float
    log: bool
    whole: bool = False  # only whole numbers


Space = dict[str, Range | list[str]]  # by the flag's name in Args. Choices stay text, for the script to parse.


def parse_range(entry: str, text: str) -> Range:
    try:
        low, high, *scale = (part.strip() for part in text.split(":"))
        span = Range(float(low), float(high), log=scale == ["log"])
        if scale not in ([], ["log"]) or not math.isfinite(span.high - span.low):
            raise ValueError
    except ValueError:
        raise ToolError(f"--search {entry} is not a range of two numbers. {FORMS}") from None
    if span.low >= span.high:
        raise ToolError(f"--search {entry} is empty. Put the lower end first, or give a fixed value after --.")
    if span.log and span.low <= 0:
        raise ToolError(f"--search {entry} is logarithmic, so it must start above 0.")
    return span


def parse_choices(entry: str, text: str) -> list[str]:
    """A JSON list allows values with commas or colons in them."""
    if text.startswith("["):
        try:
            choices = [value if isinstance(value, str) else json.dumps(value) for value in json.loads(text)]
        except ValueError as error:
            raise ToolError(f"--search {entry} is not a JSON list ({error}). Check its quotes.") from None
    else:
        choices = [value.strip() for value in text.split(",")]
    choices = list(dict.fromkeys(choices))
    if len(choices) < 2 or "" in choices:
        raise ToolError(f"--search {entry} needs two or more values, none of them empty. {FORMS}")
    return choices


def parse_space(entries: list[str]) -> Space:
    space: Space = {}
    for entry in entries:
        match = re.fullmatch(r"-{0,2}(?P<flag>\w[\w.-]*)\s*=(?P<values>.*)", entry.strip(), re.DOTALL)
        if not match:
            raise ToolError(f"--search {entry} names no flag. {FORMS}")
        name, text = match["flag"].replace("-", "_"), match["values"].strip()
        if name in space:
            raise ToolError(f"--search names {match['flag']} twice. Remove one.")
        is_range = ":" in text and not text.startswith("[")
        space[name] = parse_range(entry, text) if is_range else parse_choices(entry, text)
    return space


def round_within(span: Range, value: float) -> float:
    """Keep a few digits of the range's width, or on a logarithmic scale of the value if that is smaller."""
    width = span.high - span.low
    scale = min(value, width) if span.log else width
    rounded = round(value, decimals_for(scale, SIGNIFICANT_DIGITS))
    return min(max(rounded, span.low), span.high)


def fit_to_script(space: Space, defaults: dict[str, Any], script: str) -> Space:
    """Check the names. A range is of whole numbers if its ends and the flag's default are."""
    fitted: Space = {}
    for name, span in space.items():
        flag = name.replace("_", "-")
        if name not in defaults:
            similar = difflib.get_close_matches(name, defaults, n=1)
            hint = f" Did you mean {similar[0].replace('_', '-')}?" if similar else ""
            raise ToolError(f"{script} has no hyperparameter {flag}.{hint}")
        if isinstance(span, Range):
            if isinstance(defaults[name], bool | str | dict | list):
                raise ToolError(f"{flag} is not a number. Give it choices, as FLAG=A,B,C.")
            span = span._replace(whole=isinstance(defaults[name], int) and span.low % 1 == span.high % 1 == 0)
        fitted[name] = span
    return fitted


def suggest(trial: Any, space: Space) -> list[str]:
    """An Optuna trial's values, as flags."""
    flags = []
    for name, span in space.items():
        if not isinstance(span, Range):
            value = trial.suggest_categorical(name, span)
        elif span.whole:
            value = trial.suggest_int(name, int(span.low), int(span.high), log=span.log)
        else:
            value = round_within(span, trial.suggest_float(name, span.low, span.high, log=span.log))
        flags.append(f"{as_flag(name)}={value}")
    return flags
