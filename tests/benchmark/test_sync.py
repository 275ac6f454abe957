"""benchmark.sync replaces a file's tail, and nothing else."""

import codecs
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from benchmark import sync
from benchmark.common.cli import ToolError
from benchmark.common.scripts import ALGOS

HEAD = '"""Café."""\nimport math\n\n\nclass Args:\n    seed: int = 1\n\n\ndef train(args):\n    return log(args)\n\n\n'
OLD = "# ---- plumbing ----\ndef log(args):\n    return args.seed\n"
NEW = "# ---- plumbing: naïve ----\ndef log(args):\n    return math.sqrt(args.seed)\n"


def write(name, text):
    Path(name).write_text(text, encoding="utf-8", newline="")
    return Path(name)


def contents():
    return {path.name: path.read_bytes().decode(errors="replace") for path in Path().glob("*.py")}


@pytest.fixture(autouse=True)
def scripts():
    write("source.py", HEAD + NEW)
    write("a.py", HEAD + OLD)
    write("b.py", "# mine\n" + HEAD + OLD)
    write("notes.py", "print('no banner'\n")


def test_every_script_in_the_folder_gets_the_tail_and_the_diff_shows_once(capsys):
    expected = contents() | {"a.py": HEAD + NEW, "b.py": "# mine\n" + HEAD + NEW}
    assert sync.main(["source.py"]) == 0 and contents() == expected
    output = capsys.readouterr().out
    assert output.count("-    return args.seed\n+    return math.sqrt(args.seed)") == 1 and "2 of 2 files" in output
    assert sync.main(["source.py", "--check"]) == 0 and "0 of 2 files" in capsys.readouterr().out


@pytest.mark.parametrize("words", ["--check source.py a.py", "source.py --check a.py", "source.py a.py --check"])
def test_check_writes_nothing(words, capsys):
    before = contents()
    assert sync.main(words.split()) == 1 and contents() == before
    assert "1 of 1 files would change.\n  a.py" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "fork", "message"),
    [
        (HEAD + NEW, HEAD, "0 lines that start"),
        (HEAD + NEW, HEAD + OLD + OLD, "2 lines that start"),
        (HEAD + NEW, "def (\n" + OLD, "not valid Python.*line 1"),
        (HEAD + NEW + "def (", HEAD + OLD, "source.py is not valid Python"),
        (HEAD + NEW, HEAD.replace("import math", "") + OLD, r"fork\.py would lack math\."),
        (HEAD + NEW, HEAD + "X = helper()\n" + OLD + "def helper(): ...\n", "would lack helper"),
        (HEAD + NEW, HEAD.replace("seed", "size") + OLD.replace("seed", "size"), "would lack Args.seed"),
        (HEAD + NEW + "def save(): ...\n", HEAD + "save = 1\n" + OLD, "would replace fork.py's own save"),
        (HEAD + NEW + "# \u03bb\n", "# coding: latin-1\n" + HEAD + OLD, "has no '\u03bb'"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(source, fork, message):
    write("source.py", source)
    write("fork.py", fork)
    before = contents()
    with pytest.raises(ToolError, match=message):
        sync.main(["source.py", "a.py", "fork.py"])
    assert contents() == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_the_script_of_a_run_is_refused_even_through_a_link():
    write("config.json", "{}")
    Path("link.py").symlink_to(write("script.py", HEAD + OLD))
    with pytest.raises(ToolError, match="belongs to a run"):
        sync.main(["source.py", "link.py"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
    ],
    ids=["crlf", "bom", "latin-1"],
)
def test_a_file_keeps_its_form_its_mode_and_its_link(save):
    fork = Path("fork.py")
    fork.write_bytes(save(HEAD + OLD))
    fork.chmod(0o750)
    Path("link.py").symlink_to(fork)
    sync.main(["source.py", "link.py"])
    assert (fork.read_bytes(), fork.stat().st_mode & 0o777) == (save(HEAD + NEW), 0o750)
    assert Path("link.py").is_symlink() and sync.main(["source.py", "link.py", "--check"]) == 0


def test_a_failed_write_leaves_the_file_whole(monkeypatch):
    def full(_):
        raise OSError("no space")

    before = contents()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        sync.main(["source.py"])
    assert contents() == before and len(os.listdir()) == len(before)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.sampled_from(["x = 1", "", "# \x0c \u2028", "  # ---- plumbing"])), st.sampled_from(["\n", "\r\n"]))
def test_whatever_is_above_the_banner_stays_byte_for_byte(lines, ending):
    head = HEAD + "".join(line + ending for line in lines)
    write("fork.py", head + OLD)
    sync.main(["source.py", "fork.py"])
    assert contents()["fork.py"] == head + NEW


def test_an_edit_to_a_real_tail_reaches_another_script():
    source, target = (Path(shutil.copy(ALGOS / name, ".")) for name in ("ppo_continuous.py", "ppo_discrete.py"))
    head = target.read_bytes().partition(b"\n# ---- plumbing")[0]
    source.write_bytes(source.read_bytes() + b"# an edit\n")
    sync.main([source.name, target.name])
    assert target.read_bytes() == head + b"".join(source.read_bytes().partition(b"\n# ---- plumbing")[1:])
