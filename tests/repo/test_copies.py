"""Scripts repeat each other on purpose. What they share must not drift apart."""

import ast
import sys
import tomllib
from collections import defaultdict

import pytest
from helpers import ROOT

BANNER = "# ---- plumbing"
SOURCES = {path.stem: path.read_text() for path in sorted(ROOT.glob("algos/[a-z]*.py"))}
ATARI = {name for name in SOURCES if "atari" in name}
# The definitions that every algorithm has a version of
OWN = {"Args", "Agent", "read_spaces", "estimate", "train", "Policy"}
# For other names that stand for more than one definition: the groups of scripts that differ from the remaining ones
VARIANTS = {
    "Spaces": ["a2c_continuous acktr_continuous", " ".join(ATARI), "dqn_discrete ppo_discrete", "ppo_multimodal"],
    "Rollout": ["avg_ppo_continuous", "ppo_continuous ppo_discrete", "ppo_atari ppo_atari_multigpu"],
    "collect": ["avg_ppo_continuous", "ppo_continuous ppo_discrete", "ppo_atari ppo_atari_multigpu"],
    "Batch": ["a2c_continuous acktr_continuous", "acer_continuous", "ppo_atari ppo_atari_multigpu"],
    "Categorical": ["ppo_discrete"],
    "Decision": ["appo_atari", "ga3c_atari"],
    "update": ["appo_atari", "ppo_atari ppo_atari_multigpu"],
    "ppo_loss": ["ppo_discrete", "ppo_atari ppo_atari_multigpu"],
    "PolicyOptimizer": ["avg_ppo_continuous", "ppo_discrete"],
    "Transitions": ["dqn_atari dqn_discrete", "flash_sac_continuous"],
    "actor_loss": ["flash_sac_continuous"],
    "critic_loss": ["flash_sac_continuous"],
    "project": ["flash_sac_continuous"],
    "play_step": ["dqn_atari"],
    "play": [],
    "allocate": [],
    "load_policy": [],
}
RECURRENT = ["ppo_atari_lstm", "ppo_multimodal"]  # which carry a memory through most of those
KEEP_THEIR_KIND = {"Spaces", "Categorical"}
# The scripts in which a flag that all have means something else, so that its help differs
OWN_HELP = {
    "env_id": {"sac_her", *ATARI},
    "seed": {"appo_atari", "ga3c_atari"},
}


def definitions(source):
    """The text of each function and class above the banner, by name."""
    lines = (head := source.split(BANNER)[0]).splitlines()
    nodes = [node for node in ast.parse(head).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {x.name: "\n".join(lines[min(y.lineno for y in [x, *x.decorator_list]) - 1 : x.end_lineno]) for x in nodes}


def drifted(sources):
    """The names whose definitions differ within a group of scripts."""
    texts = defaultdict(set)
    for script, source in sources.items():
        for name, text in definitions(source).items():
            groups = VARIANTS.get(name, []) + (RECURRENT if name in VARIANTS.keys() - KEEP_THEIR_KIND else [])
            texts[name, next((group for group in groups if script in group.split()), None)].add(text)
    return {name for (name, _), kinds in texts.items() if len(kinds) > 1} - OWN


def test_every_script_ends_in_the_same_plumbing():
    tail = SOURCES["ppo_continuous"].split(BANNER)[1]
    differing = [name for name, source in SOURCES.items() if source.split(BANNER)[1:] != [tail]]
    assert differing == [], "run python -m benchmark.sync on the script that you edited"
    assert tail.count("\n") <= 500


def test_no_script_is_too_long_to_read():
    assert {name for name, source in SOURCES.items() if source.count("\n") > 1500} == set()


def test_definitions_of_one_name_are_equal():
    assert drifted(SOURCES) == set()


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("@torch.no_grad()\ndef collect", "def collect", "collect"),
        ("self.count.add_(len(x))", "self.count.add_(1)", "Normaliser"),
    ],
)
def test_a_drift_is_noticed(old, new, name):
    assert drifted(SOURCES | {"ppo_continuous": SOURCES["ppo_continuous"].replace(old, new)}) == {name}


def flags(source):
    """Each flag's type and help."""
    text = definitions(source)["Args"]
    lines, fields = text.splitlines(), [node for node in ast.parse(text).body[0].body if type(node) is ast.AnnAssign]
    return {f.target.id: (ast.unparse(f.annotation), lines[f.end_lineno - 1].partition("  # ")[2]) for f in fields}


def test_the_flags_of_every_script_agree_in_type_and_help():
    found = {script: flags(source) for script, source in SOURCES.items()}
    common = set.intersection(*map(set, found.values())) - {"num_envs"}  # whose default some derive
    assert common >= {"total_timesteps", "run_dir", "track", "eval_every", "curriculum", *OWN_HELP}
    for name in sorted(common):
        kind, help_text = found["ppo_continuous"][name]
        assert {script for script in found if found[script][name][0] != kind} == set(), name
        assert {script for script in found if found[script][name][1] != help_text} == OWN_HELP.get(name, set()), name


@pytest.mark.parametrize("script", SOURCES)
def test_inline_requirements_are_the_projects_and_cover_the_imports(script):
    block = SOURCES[script].split("# /// script\n")[1].split("# ///")[0]
    inline = tomllib.loads("\n".join(line.removeprefix("#") for line in block.splitlines()))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert inline["requires-python"] == project["requires-python"]
    assert set(inline["dependencies"]) <= {line.replace("[mujoco]", "") for line in project["dependencies"]}

    nodes = list(ast.walk(ast.parse(SOURCES[script])))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {module.split(".")[0].removesuffix("_core") for module in modules} - sys.stdlib_module_names
    assert packages == {line.split(">=")[0] for line in inline["dependencies"]}
