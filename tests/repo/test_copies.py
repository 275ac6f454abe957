"""Scripts copy from each other on purpose. benchmark/syncing/shared.toml says what they share, and they keep to it."""

import ast
import tomllib

import pytest
from helpers import ROOT

from benchmark import sync
from benchmark.syncing.files import read_script
from benchmark.syncing.table import TABLE, disagreements, read_table

SCRIPTS = sorted(path for path in (ROOT / "algos").glob("*.py") if path.name != "__init__.py")
# The scripts in which a flag that all have means something else, so that its help differs.
OWN_HELP = {
    "env_id": {"sac_her", *(path.stem for path in SCRIPTS if "atari" in path.stem)},
    "seed": {"appo_atari", "ga3c_atari"},
    "num_envs": {"acer_continuous", "appo_atari", "ga3c_atari", "ppo_atari_multigpu"},
    "compile": {"ga3c_atari"},
    "num_threads": {"ppo_atari_multigpu"},
}


@pytest.fixture(scope="module")
def scripts():
    return {path.stem: read_script(path) for path in SCRIPTS}


def test_the_scripts_agree_with_the_table(scripts):
    table = read_table(TABLE)
    assert disagreements(table, [*scripts.values()]) == [], f"run python -m benchmark.sync SCRIPT, or edit {TABLE}"
    assert table.scripts == scripts.keys()


def test_the_plumbing_has_one_banner_and_one_order(capsys):
    assert sync.main([str(ROOT / "algos" / "ppo_continuous.py"), "--check"]) == 0, capsys.readouterr().out
    assert capsys.readouterr().out == f"0 of {len(SCRIPTS) - 1} files would change.\n"


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("MAX_EVAL_STEPS = 50_000", "MAX_EVAL_STEPS = 5_000", "MAX_EVAL_STEPS"),
        ("@torch.no_grad()\ndef collect", "def collect", "collect"),
        ("self.count.add_(len(x))", "self.count.add_(1)", "Normaliser"),
        ("\nclass Envs", "\n# A comment.\nclass Envs", "Envs"),
    ],
)
def test_a_drift_is_noticed(scripts, tmp_path, old, new, name):
    path = tmp_path / "ppo_continuous.py"
    path.write_text(scripts[path.stem].text.replace(old, new))
    edited = scripts | {path.stem: read_script(path)}
    assert [line.partition(":")[0] for line in disagreements(read_table(TABLE), [*edited.values()])] == [name]


def flags(script):
    """Each flag's type and help."""
    text = script.definitions["Args"].text
    lines, fields = text.splitlines(), [node for node in ast.parse(text).body[0].body if type(node) is ast.AnnAssign]
    return {f.target.id: (ast.unparse(f.annotation), lines[f.end_lineno - 1].partition("  # ")[2]) for f in fields}


def test_the_flags_of_every_script_agree_in_type_and_help(scripts):
    found = {stem: flags(script) for stem, script in scripts.items()}
    common = set.intersection(*map(set, found.values()))
    assert common >= {"total_timesteps", "run_dir", "track", *OWN_HELP}
    for name in sorted(common):
        kind, help_text = found["ppo_continuous"][name]
        assert {stem for stem in found if found[stem][name][0] != kind} == set(), name
        assert {stem for stem in found if found[stem][name][1] != help_text} == OWN_HELP.get(name, set()), name


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_inline_requirements_are_the_projects(script):
    block = script.read_text().split("# /// script\n")[1].split("# ///")[0]
    inline = tomllib.loads("\n".join(line.removeprefix("#") for line in block.splitlines()))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert inline["requires-python"] == project["requires-python"]
    assert set(inline["dependencies"]) <= {line.replace("[mujoco]", "") for line in project["dependencies"]}
