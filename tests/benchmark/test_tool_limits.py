"""How the tools read their flags, what they refuse at once, and the locks that the tools take."""

import errno
import importlib
import sys
from pathlib import Path

import filelock
import pytest
from hypothesis import given, strategies as st

from benchmark.common.cli import MAX_SEED, ToolError, parse_flags_and_rest
from benchmark.common.locks import in_use, locked
from benchmark.run.flags import Flags

# By tool: the arguments that it requires, and its flags that count something.
COUNTS = {
    "run": ("--env-ids A", "num-seeds workers cpus gpus retries"),
    "tune": ("--env-ids A --search x=0:1", "trials num-seeds final-seeds workers"),
    "check": ("fork.py", "patience workers"),
    "evaluate": ("run", "episodes"),
    "speed": ("", "rounds steps"),
}
HUGE = [(tool, flag, "1e9") for tool, (_, flags) in COUNTS.items() for flag in flags.split()]
HUGE += [("run", "workers", "5000"), ("run", "start-seed", "1e300"), ("run", "time", "400d")]
HUGE += [("run", "memory", "9" * 400 + "G")]


@pytest.mark.parametrize(("tool", "flag", "value"), HUGE, ids=lambda text: text[:12])
def test_a_huge_value_is_refused(tool, flag, value, capsys):
    with pytest.raises((SystemExit, ToolError)) as refusal:
        importlib.import_module(f"benchmark.{tool}.__main__").main([*COUNTS[tool][0].split(), f"--{flag}={value}"])
    assert refusal.type is ToolError or refusal.value.code == 2
    message = " ".join(f"{refusal.value} {capsys.readouterr().err}".replace("│", "").split())
    assert f"--{flag}" in message and "must be" in message and value[:20] in message


def parse(*words):
    return parse_flags_and_rest(Flags, ["--env-ids", "A", *words], "run")


@given(st.integers(0, MAX_SEED))
def test_a_seed_is_never_rounded(seed):
    assert parse(f"--start-seed={seed}")[0].start_seed == seed


@pytest.mark.parametrize("text", ["nan", "inf", "1.5", "0", "10001", "three", ""])
def test_what_is_no_count(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(f"--num-seeds={text}")
    assert "from 1 to 10,000" in " ".join(capsys.readouterr().err.replace("│", "").split())


@pytest.mark.parametrize(
    ("words", "track"),
    [("", None), ("--track", True), ("--track true", True), ("--track=True", True), ("--no-track --track", True)]
    + [(words, False) for words in ("--no-track", "--track False", "--track=false")],
)
def test_every_spelling_of_a_switch(words, track):
    flags, rest = parse(*words.split(), "--num-seeds", "1e3", "--", "--track", "--", "x")
    assert (flags.track, flags.num_seeds, rest) == (track, 1000, ["--track", "--", "x"])


def test_a_flag_of_the_script_is_sent_behind_the_dashes():
    with pytest.raises(ToolError, match=r"--total-timesteps 5\. The script's flags go after --"):
        parse("--total-timesteps", "5")


def test_a_lock_excludes_others_only_while_it_is_held():
    with locked(Path(".lock"), wait=False):
        assert in_use(Path())
        with pytest.raises(filelock.Timeout), locked(Path(".lock"), wait=False):
            pass
    assert not in_use(Path())


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_killed_jobs_file_blocks_nothing(number, monkeypatch, capsys):
    def flock(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr("fcntl.flock", flock)
    Path(".lock").write_text("123\nanother-host\n")
    assert not in_use(Path())
    with locked(Path(".lock"), wait=False):
        assert "has no locks" in capsys.readouterr().err
