"""The project installs whole, and its scripts and tools run away from the checkout."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, config, python, result

from benchmark.export import __main__ as export

pytestmark = pytest.mark.slow
PACKAGES = ["algos", "benchmark"]
PIP = [sys.executable, "-m", "pip", "-q"]
GIT = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]


def package_files(top):
    """Modules and data alike."""
    paths = [path for package in PACKAGES for path in Path(top, package).rglob("*")]
    return {path.relative_to(top) for path in paths if path.is_file() and "__pycache__" not in path.parts}


def commit_a_copy_of_the_checkout():
    """So that a git URL has the changes that are not yet committed, and no build leaves files in the checkout."""
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    shutil.copy(ROOT / ".gitignore", "source")
    for words in (["init"], ["add", "--all"], ["commit", "--message=copy"]):
        subprocess.run([*GIT, *words], check=True, capture_output=True)


def test_the_export_extra_has_what_the_tool_asks_for_and_ci_installs_it():
    """The tool's own tests are skipped without it."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    floors = dict(requirement.replace("-", "_").split(">=") for requirement in extras["export"])
    assert floors.pop("torch") == export.MIN_TORCH
    assert {*floors} == {*export.PACKAGES}
    assert "export" in extras["dev"][0].removeprefix("briskrl[").removesuffix("]").split(",")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_project_is_whole_and_trains(origin):
    commit_a_copy_of_the_checkout()
    if origin == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "./source"], check=True)
        [requirement] = Path().glob("briskrl-*.whl")
    else:
        requirement = f"git+{Path('source').absolute().as_uri()}"
    subprocess.run([*PIP, "install", "--no-deps", "--target", "site", requirement], check=True)
    site = Path("site").absolute()
    assert package_files(site) == package_files("source")
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {*PACKAGES}

    env = {"PYTHONPATH": str(site)}
    for package in PACKAGES:
        assert python("-c", f"import {package}; print({package}.__file__)", env=env)[1].startswith(str(site))
    flags = ["--num-envs=4", "--num-steps=64", "--total-timesteps=512", "--eval-episodes=1", "--num-threads=1"]
    assert python("-m", "algos.ppo_continuous", "--env-id=Pendulum-v1", *flags, "--run-dir=run", env=env)[0] == 0
    [expected] = result("run")["eval_returns"]
    assert f"return {expected:.2f} over 1" in python("-m", "benchmark.evaluate", "run", "--episodes=1", env=env)[1]
    assert (
        python("-m", "algos.ppo_continuous", "--env-id=gymnasium:Pendulum-v1", *flags, "--run-dir=gym", env=env)[0] == 0
    )
    assert config("gym")["backend"] == "gymnasium" and result("gym")["global_step"] == 512
    assert -200 * 16.3 < result("gym")["eval_return"] < 0  # the most that 200 steps can cost

    # The runner finds the installed script, and repeats that run.
    sweep = ["--env-ids=Pendulum-v1", "--num-seeds=1", "--no-track"]
    status, output = python("-m", "benchmark.run", *sweep, "--", *flags, env=env)
    assert status == 0 and "| Pendulum-v1 | ppo_continuous |" in " ".join(output.split()), output
    [run_dir] = Path("runs").rglob("seed-1")
    assert result(run_dir)["eval_returns"] == pytest.approx([expected])
