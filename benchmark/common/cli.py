"""What the tools' command lines share: a thin layer on tyro, and the way errors end a tool."""

import contextlib
import importlib.util
import os
import shlex
import sys
import typing
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import tyro
from tyro.constructors import PrimitiveConstructorSpec

Flags = TypeVar("Flags")

# Exit statuses. A script uses the same, and after a signal both exit with 128 + its number, as a shell reports it.
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130  # SIGINT
BROKEN_PIPE = 141  # SIGPIPE
TERMINATED = 143  # SIGTERM

# Limits on flags that several tools have. More would only exhaust memory or time.
MAX_SEED = 2**64
MAX_SEEDS = 10_000
MAX_WORKERS = 1024  # on one machine
MAX_STEPS = 100_000_000  # to time


class ToolError(Exception):
    """Bad input. The message names the cause and the fix; the tool prints it and exits with status 2."""


def read_with(read: Callable[[str], Any], metavar: str) -> PrimitiveConstructorSpec:
    """For `Annotated[T, ...]`: a flag of one word. `read` raises ValueError to say what the word must be."""
    return PrimitiveConstructorSpec(1, metavar, lambda words: read(words[0]), lambda _: True, lambda x: [str(x)])


def whole(minimum: int, maximum: int) -> PrimitiveConstructorSpec:
    """For `Annotated[int, ...]`: a whole number in a range, written as 1000, 1_000 or 1e3."""

    def read(text: str) -> int:
        with contextlib.suppress(ValueError):
            number = int(text) if text.isdecimal() else float(text)  # a float would round a long seed
            if minimum <= number <= maximum and number % 1 == 0:
                return int(number)
        raise ValueError(f"must be a whole number from {minimum} to {maximum:,}, not {text}")

    return read_with(read, "INT")


def spell_out_switches(words: list[str], switches: list[str]) -> list[str]:
    """Rewrite --track, --no-track and --track false as --track=True or --track=False. tyro takes only one style."""
    spelled, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        name, equals, value = word.replace("_", "-").partition("=")
        if name in switches:
            if not equals:
                value = rest.pop(0) if rest and rest[0].lower() in ("true", "false") else "True"
            word = f"{name}={value.capitalize()}"
        elif (positive := name.replace("--no-", "--", 1)) in switches and not equals:
            word = f"{positive}=False"
        spelled.append(word)
    return spelled


def parse_flags(kind: type[Flags], argv: list[str], tool: str, advice: str = "See --help.") -> Flags:
    """Fill a dataclass. Its docstring and its fields' comments are the help. Bad input exits with status 2."""
    switches = [as_flag(name) for name, hint in typing.get_type_hints(kind).items() if hint in (bool, bool | None)]
    flags, unknown = tyro.cli(
        kind,
        prog=f"python -m benchmark.{tool}",
        args=spell_out_switches(argv, switches),
        config=(tyro.conf.FlagConversionOff, tyro.conf.DisallowNone),
        return_unknown_args=True,
    )
    if unknown:
        raise ToolError(f"unknown arguments: {shlex.join(unknown)}. {advice}")
    return flags


def parse_flags_and_rest(kind: type[Flags], argv: list[str], tool: str) -> tuple[Flags, list[str]]:
    """The tool's own flags, and the words after --, which are for the script."""
    split = argv.index("--") if "--" in argv else len(argv)
    return parse_flags(kind, argv[:split], tool, "The script's flags go after --."), argv[split + 1 :]


def require(purpose: str, *packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise ToolError(f"{purpose} needs {missing[0]}. Install it: pip install {' '.join(packages)}")


def as_flag(name: str) -> str:
    """The flag for a field of a script's Args."""
    return "--" + name.replace("_", "-")


def run_tool(main: Callable[[list[str]], int]) -> NoReturn:
    try:
        sys.exit(main(sys.argv[1:]))
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        sys.exit(BROKEN_PIPE)
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the free disk space.", file=sys.stderr)
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
