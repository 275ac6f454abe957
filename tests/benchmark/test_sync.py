"""benchmark.sync, on three made-up scripts and on copies of the real ones."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, python, toy_flags
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmark import sync
from benchmark.common.cli import ToolError
from benchmark.syncing.files import read_script
from benchmark.syncing.table import TABLE, disagreements, read_table

SCRIPT = '''"""An algorithm."""

# /// script
# dependencies = ["numpy"]
# ///

import json
import os
from dataclasses import dataclass

import numpy as np


@dataclass
class Args:
    seed: int = 1


def gae(x: float) -> float:
    return float(np.exp(x))


def train(args: Args) -> str:
    return save(gae(OWN)) + spaces()


# ---- plumbing ----

LIMIT = 5  # steps


def spaces() -> str:
    return "VARIANT"


def where() -> str:
    return os.getcwd()


class Run:
    limit = LIMIT


def save(x: float) -> str:
    return json.dumps([x, where(), Run.limit])


if __name__ == "__main__":
    raise SystemExit(train(Args()))
'''
TOY_TABLE = 'own = ["Args", "train"]\n[groups]\nvector = "a b"\n[variants]\nspaces = ["vector", "c"]\n'
A, B, C, FORK = Path("algos/a.py"), Path("algos/b.py"), Path("algos/c.py"), Path("fork.py")
BANNER = "# ---- plumbing ----\n"
WHERE = "def where() -> str:\n    return os.getcwd()\n\n\n"
RUN = "class Run:\n    limit = LIMIT\n\n\n"
# Each is a list of replacements that a maintainer might make in the source.
EDITS = {
    "trailing comment": [("5  # steps", "6  # episodes")],
    "comment above": [("class Run", "# One run.\nclass Run")],
    "comment ending a body": [("Run.limit])\n", "Run.limit])\n    # No more.\n")],
    "decorator": [("def save", "@functools.cache\ndef save"), ("import json\n", "import functools\nimport json\n")],
    "constants": [("LIMIT = ", "BASE = 2\nSCALE = BASE + 1\nLIMIT = SCALE * ")],
    "helper": [
        ("json.dumps([x,", "json.dumps([half(x),"),
        ("if __name__", "def half(x: float) -> float:\n    return x / 2\n\n\nif __name__"),
    ],
    "member": [("import dataclass", "import MISSING, Field, dataclass"), ("limit = LIMIT", "limit = Field, MISSING")],
    "library": [
        ("os.getcwd()", "str(Path.cwd())"),
        ("import os\n", ""),
        ("\n\nimport numpy", "\nfrom pathlib import Path\n\nimport numpy"),
    ],
    "package": [
        ("as np\n", "as np\nimport scipy.special\n"),
        ("np.exp(x)", "np.exp(scipy.special.expit(x))"),
        ('["numpy"]', '["numpy", "scipy"]'),
    ],
    "rename": [("where", "folder")],
    "headings": [
        (BANNER + "\n", BANNER + "# 1. Limits\n# 2. Saving\n\n# -- 1. Limits --\n\n"),
        ("def spaces", "# -- 2. Saving --\n\n\ndef spaces"),
    ],
    "order": [(RUN, ""), ("def spaces", RUN + "def spaces")],
}


def original(own=1, variant="vectors"):
    return SCRIPT.replace("OWN", str(own)).replace("VARIANT", variant)


def edited(text, *pairs):
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text


def edit(path, *pairs):
    path.write_text(edited(path.read_text(), *pairs))


def run(*words):
    return sync.main([*map(str, words)])


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_ruff_passes(*paths):
    for command in (["check"], ["format", "--diff"]):
        words = [sys.executable, "-m", "ruff", *command, "--no-cache", "--config", ROOT / "pyproject.toml", *paths]
        result = subprocess.run(words, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout


def write_toys():
    for path, text in {A: original(1), B: original(2), C: original(3, "pixels"), FORK: original(4)}.items():
        path.write_text(text)


@pytest.fixture
def toys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("algos").mkdir()
    Path("table.toml").write_text(TOY_TABLE)
    monkeypatch.setattr(sync, "TABLE", Path("table.toml"))
    write_toys()


@pytest.fixture
def real(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "algos", "algos", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_arrives_as_if_made_by_hand(toys, name):
    edit(A, *EDITS[name])
    assert run(A) == 0
    assert B.read_text() == edited(original(2), *EDITS[name])
    assert C.read_text() == edited(original(3, "pixels"), *EDITS[name])
    assert FORK.read_text() == original(4)
    A.write_text(original())
    if name != "headings":  # a source without any leaves them alone
        run(A)
        assert B.read_text() == original(2)


def test_a_variant_reaches_only_its_scripts_and_own_code_none(toys):
    edit(A, ('"vectors"', '"flat"'), ("seed: int = 1", "seed: int = 9"))
    run(A)
    assert (B.read_text(), C.read_text()) == (original(2, "flat"), original(3, "pixels"))


def test_targets_limit_the_copy(toys):
    edit(A, ("5  #", "6  #"))
    run(A, C, C.resolve(), A)
    assert (B.read_text(), C.read_text()) == (original(2), edited(original(3, "pixels"), ("5  #", "6  #")))


def test_what_the_target_still_uses_stays(toys):
    edit(B, ("gae(2)", "gae(len(where()))"))
    edit(C, ("gae(3)", 'gae(3)) + str(cast("os.PathLike", 1)'))
    edit(A, (WHERE, ""), ("where(), ", ""), ("import os\n", ""))
    run(A)
    assert WHERE in B.read_text() and "import os\n" in B.read_text()
    assert WHERE not in C.read_text() and "import os\n" in C.read_text()


def test_a_local_variable_is_no_use_of_an_import(toys):
    edit(A, ("return os.getcwd()", 'os = "here"\n    return os'), ("import os\n", ""))
    run(A)
    assert "import os" not in B.read_text()


def test_a_definition_follows_across_the_banner_but_not_in_a_fork(toys):
    move = [(WHERE, ""), ("def train", WHERE.replace("getcwd()", "sep") + "def train")]
    edit(A, *move)
    run(A, B, FORK)
    assert "where" in [block.name for block in read_script(B).algorithm]
    assert B.read_text().count("def where") == 1 and "os.sep" in B.read_text()
    assert FORK.read_text() == original(4)  # it is algorithm now, which a fork keeps as it is


def test_a_subclass_stays_below_its_base_when_the_order_changes(toys):
    edit(B, ("if __name__", "class Mine(Run):\n    pass\n\n\nif __name__"))
    edit(A, (RUN, ""), ("if __name__", RUN + "if __name__"))
    run(A)
    assert [block.name for block in read_script(B).plumbing[-4:-1]] == ["save", "Run", "Mine"]


def test_a_long_import_is_wrapped_and_keeps_its_comment(toys):
    names = "AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Collection, Container, Coroutine"
    edit(A, ("import os\n", f"import os\nfrom collections.abc import {names}\n"), ("= LIMIT", f"= {names}"))
    edit(B, ("import os\n", "import os\nfrom collections.abc import Sized  # mine\n"), ("gae(2)", "gae(id(Sized))"))
    run(A)
    assert "import (  # mine\n    AsyncGenerator,\n" in B.read_text()
    assert_ruff_passes(B, C)


def test_check_writes_nothing_and_shows_a_diff_once(toys, capsys):
    edit(A, *EDITS["rename"])
    before = contents()
    assert run(A, "--check") == 1
    assert contents() == before
    output = capsys.readouterr().out
    assert output.count("-def where() -> str:\n+def folder() -> str:\n") == 1
    assert output.splitlines()[-3:] == [
        f"{B}: changed save; added folder; removed where",
        f"{C}: changed save; added folder; removed where",
        "2 of 2 files would change.",
    ]


def test_a_script_that_the_table_lacks_is_skipped(toys, capsys):
    mine = FORK.rename("algos/mine.py")
    edit(A, ("np.exp", "np.log"))
    run(A)
    assert mine.read_text() == original(4)
    assert f"{mine}: skipped" in capsys.readouterr().out
    with pytest.raises(ToolError, match="is not in the table"):
        run(mine)


def test_a_fork_keeps_its_algorithm_and_its_own_plumbing(toys, capsys):
    own = [("def train", "def half(x: float) -> float:\n    return x\n\n\ndef train")]
    own += [("class Run", "# -- 7. Mine --\n\n\ndef mine() -> int:\n    return 1\n\n\nclass Run")]
    edit(FORK, *own, ("Run.limit]", "mine()]"))
    edit(A, *EDITS["helper"], *EDITS["package"], *EDITS["headings"], ("[half(x),", "[half(x), args.size,"))
    edit(A, ("seed: int = 1", "size: int = 1"))
    run(A, FORK)
    assert FORK.read_text() == edited(original(4), *own, *EDITS["headings"], ("[x,", "[half(x), args.size,"))
    output = capsys.readouterr().out
    for note in ("half is defined above the banner", "nothing uses mine", 'lacks "scipy"', "reads args.size"):
        assert note in output


def test_a_forks_first_line_stays_first(toys):
    FORK.write_text("#!/usr/bin/env python\n" + original(4)[original(4).index("import json") :])
    edit(A, *EDITS["decorator"])
    run(A, FORK)
    assert FORK.read_text().startswith("#!/usr/bin/env python\n\nimport functools\nimport json\n")


def test_plumbing_that_is_a_scripts_own_reaches_only_its_forks(toys):
    edit(sync.TABLE, ('"train"', '"train", "where"'))
    edit(B, ("return os.getcwd()", "raise NotImplementedError"))
    edit(A, ("os.getcwd()", "os.getcwd().lower()"))
    run(A, C, FORK)
    assert "lower" in FORK.read_text() and "lower" not in C.read_text()
    with pytest.raises(ToolError, match="other variants of where"):
        run(B, FORK)


def test_a_helper_from_above_the_banner_goes_below_it_in_a_fork(toys):
    edit(A, ("def train", "STEP = 2\n\n\ndef train"), ("LIMIT = 5", "LIMIT = STEP"))
    run(A, FORK)
    assert FORK.read_text() == edited(original(4), ("LIMIT = 5", "STEP = 2\n\nLIMIT = STEP"))


@pytest.mark.parametrize(
    ("target", "theirs", "ours", "message"),
    [
        (C, [("def save(x: float)", "def save(x: float")], [], r"c\.py, line 44: .*Correct it"),
        (C, [("# steps", "# \0")], [], "line 29: .*null bytes"),
        (C, [(BANNER, "")], [], r"c\.py has no banner\. Put"),
        (C, [(BANNER, f'"""\n{BANNER}"""\n')], [], "has no banner"),
        (C, [("class Run", BANNER + "class Run")], [], "line 40: a second"),
        (FORK, [('"vectors"', '"pixels"  # edited')], [], r"other variants of spaces than a\.py.* c\.py\.$"),
        (C, [("def gae", "def half(): ...\ndef gae")], EDITS["helper"], "its algorithm has a half"),
        (FORK, [("import os", "from posix import os"), ("gae(4)", "os")], [], "its os is not a.py's"),
        (FORK, [("def gae", "Path = 1\ndef gae")], EDITS["library"], "it defines Path"),
        (FORK, [("class Args", "class Flags"), ("Args", "Flags")], [], "it needs Args"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(toys, target, theirs, ours, message):
    edit(A, ("5  #", "6  #"), *ours)
    edit(target, *theirs)
    before = contents()
    with pytest.raises(ToolError, match=message):
        run(A, B, target)
    assert contents() == before


def test_the_script_of_a_run_is_refused_even_through_a_link(toys):
    Path("config.json").write_text("{}")
    FORK.symlink_to(FORK.rename("script.py"))
    edit(A, ("5  #", "6  #"))
    with pytest.raises(ToolError, match="could not resume"):
        run(A, FORK)
    assert FORK.read_text() == original(4)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace('algorithm."""\n\n', 'algorithm."""\n\r\n').encode(),
        lambda text: text.rstrip().encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
        lambda text: text.replace("An algorithm", "An\f\u2028algorithm").encode(),
    ],
    ids=["crlf", "cr", "mixed", "bom", "latin-1", "separators"],
)
def test_a_file_keeps_its_form_its_mode_and_its_link(toys, save):
    FORK.symlink_to(FORK.rename("kept.py"))
    FORK.write_bytes(save(original(4)))
    FORK.chmod(0o750)
    change = ("LIMIT = 5", "# Café\nLIMIT = 6")
    edit(A, change)
    run(A, FORK)
    assert FORK.read_bytes() == save(edited(original(4), change))
    assert FORK.is_symlink() and FORK.stat().st_mode & 0o777 == 0o750


def test_text_that_does_not_fit_the_encoding_is_refused(toys):
    FORK.write_bytes(edited(original(4), ("steps", "café")).encode("latin-1"))
    with pytest.raises(ToolError, match=r"line 29: .*UTF-8"):
        run(A, FORK)
    FORK.write_bytes(b"# coding: latin-1\n" + FORK.read_bytes())
    edit(A, ("steps", "λ"))
    with pytest.raises(ToolError, match="has no 'λ'"):
        run(A, FORK)


def test_a_failed_write_leaves_the_file_whole(toys, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    edit(A, ("5  #", "6  #"))
    before = contents()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        run(A)
    assert contents() == before


def applied(text, names):
    for name in names:
        if all(old in text for old, _ in EDITS[name]):
            text = edited(text, *EDITS[name])
    return text


def algorithm(path):
    return [block.text for block in read_script(path).algorithm if block.kind != "import"]


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(*[st.lists(st.sampled_from(sorted(EDITS)), unique=True)] * 2)
def test_syncing_is_idempotent_and_spares_a_forks_algorithm(toys, ours, theirs):
    write_toys()
    A.write_text(applied(original(1), ours))
    B.write_text(applied(original(2), theirs))
    FORK.write_text(applied(original(4), theirs))
    before = algorithm(FORK)
    run(A, B, FORK)
    assert run(A, B, FORK, "--check") == 0
    assert algorithm(FORK) == before
    assert disagreements(read_table(sync.TABLE), [read_script(A), read_script(B)]) == [
        "spaces: listed for c, which does not define it"
    ]
    assert_ruff_passes(B, FORK)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("", "", None),
        (', "train"', "", "train: differs between a | b | c"),
        ('"train"', '"train", "gone"', "gone: listed as own, but no script defines it"),
        ('"train"', '"train", "spaces"', "spaces: listed both as own and with variants"),
        ('"vector"', '"a"', "spaces: b is in 0 of its variants, and must be in one"),
        ('"vector"', '"a", "b"', "spaces: a and b have the same text, so join their variants"),
        ('"c"', '"c d"', "spaces: listed for d, which does not define it"),
        ("spaces =", 'gae = ["a b c"]\nspaces =', "gae: needs two variants or more, each with a script"),
    ],
)
def test_a_wrong_table_is_noticed(toys, old, new, message):
    edit(sync.TABLE, (old, new))
    assert disagreements(read_table(sync.TABLE), [*map(read_script, (A, B, C))]) == ([message] if message else [])


def comment_on(path, *names):
    script = read_script(path)
    edit(path, *((script.definitions[name].text, f"# New {name}.\n{script.definitions[name].text}") for name in names))


@pytest.mark.slow
def test_an_edit_of_a_real_script_reaches_exactly_those_that_share_it(real):
    before, source = contents(), Path("algos/ppo_continuous.py")
    comment_on(source, "Run", "Spaces", "gaussian_log_prob", "train")
    run(source)
    stems = read_table(TABLE).scripts
    gaussian = {"ppo_continuous", "avg_ppo_continuous", "a2c_continuous", "acktr_continuous", "ppo_multimodal"}
    expected = dict(Run=stems, Spaces={stem for stem in stems if "continuous" in stem}, train={source.stem})
    for name, reached in (expected | dict(gaussian_log_prob=gaussian)).items():
        assert {path.stem for path in before if f"# New {name}.\n" in path.read_text()} == reached
        for path in before:
            path.write_text(path.read_text().replace(f"# New {name}.\n", ""))
    assert contents() == before


@pytest.mark.slow
def test_a_real_fork_gets_only_its_own_variant_and_still_trains(real):
    source = Path("algos/ppo_continuous.py")
    shutil.copy(source, FORK)
    shutil.copy("algos/ppo_atari.py", "pixels.py")
    edit(source, ("\ndef main() -> None:\n", '\ndef main() -> None:\n    print(string.capwords("was synced"))\n'))
    edit(source, ("\nimport sys\n", "\nimport string\nimport sys\n"))
    status, output = python("-m", "benchmark.sync", source, FORK, "pixels.py")
    assert status == 2 and "Spaces" in output and "ppo_atari.py" in output
    assert run(source, FORK) == 0
    assert_ruff_passes(FORK)
    status, output = python(FORK, *toy_flags())
    assert status == 0 and "Was Synced" in output
    assert json.loads(Path("run/result.json").read_text())["global_step"] == 256
