"""benchmark.check passes the scripts, and names the bugs that are planted in copies of them."""

import ast
import re
import signal
from pathlib import Path

import psutil
import pytest
import torch
from helpers import ROOT, SCRIPT, start, wait_for

from benchmark.check import __main__ as check
from benchmark.check.learned_state import is_lost
from benchmark.check.probes import PROBES
from benchmark.common.cli import ToolError
from benchmark.probe_envs import Cues

SCRIPTS = sorted(path.stem for path in (ROOT / "algos").glob("*_*.py") if path.stem != "__init__")
COSTLY = {"ppo_atari_multigpu", "appo_atari", "ddpg_continuous", "sac_her", "dqn_atari"}  # too many for every CI run
COSTLY |= {"acer_continuous", "acktr_continuous", "dqn_discrete"}

# By name: the script, the right code, the wrong code, the probe that must fail, and words of its diagnosis.
BUGS = {
    "sign": ("ppo_discrete", "policy_loss = -torch.min(", "policy_loss = torch.min(", "learning", "sign flipped"),
    "limit-ends": ("ppo_continuous", "next_values * ~terminated", "next_values * ~done", "time-limits", "bootstrapped"),
    "reset-obs": (
        "ppo_continuous",
        "        return step\n",
        "        return step._replace(next_obs=self.obs)\n",
        "time-limits",
        "last obs",
    ),
    "no-end": ("ppo_discrete", "next_values * ~terminated", "next_values", "termination", "zeroed at a termination"),
    "no-gamma": ("ppo_continuous", "rewards + gamma * next_values", "rewards + next_values", "discounting", "gamma"),
    "last-reward": (
        "ppo_continuous",
        "rewards + gamma * next_values * ~terminated",
        "(rewards + gamma * next_values) * ~terminated",
        "terminal-reward",
        "reward on the terminal step",
    ),
    "leak": ("ppo_continuous", "gamma * lam * ~done", "gamma * lam * ~terminated", "resets", "cut at a time limit"),
    "no-offset": ("ppo_discrete", "(actions + self.action_start)", "actions", "action-bounds", "outside Discrete"),
    "no-normaliser": (
        "ppo_continuous",
        'agent.load_state_dict(checkpoint["agent"])',
        'agent.load_state_dict({k: v for k, v in checkpoint["agent"].items() if "norm" not in k}, strict=False)',
        "saved-policy",
        "normaliser",
    ),
    "clipped-log": ("ppo_continuous", "+= self.points\n", "+= np.sign(self.points)\n", "logs", "as 7.0, not 21"),
    "lost-episodes": (
        "ppo_continuous",
        "            self.episodes.append((self.steps,",
        "            if i == self.game_over.argmax():\n                self.episodes.append((self.steps,",
        "logs",
        "end together lost",
    ),
    "seed-plus-i": (
        "ppo_continuous",
        'derive_seeds(args.seed, "train", run.global_step, n=args.num_envs)',
        "[args.seed + i for i in range(args.num_envs)]",
        "seeding",
        "adjacent seeds share 7",
    ),
    "unseeded": ("ppo_continuous", "np.random.seed, torch.manual_seed)", "np.random.seed)", "seeding", "reach torch"),
    "no-optimiser": ("ppo_continuous", ', "optimizer": optimizer}', "}", "resuming", "holds no optimiser"),
    "forgotten": (
        "sac_continuous",
        '{"agent": agent, "target": target, ',
        '{"agent": agent, ',
        "resuming",
        "lost what was learned in `target`:",
    ),
    "second-optimiser": (
        "a2c_continuous",
        ', "critic_optimizer": critic_optimizer}',
        "}",
        "resuming",
        "lost what was learned in `critic_optimizer`:",
    ),
    "schedule": (
        "ppo_continuous",
        "progress = run.global_step / run.total_steps",
        'progress = (run.global_step - vars(run).setdefault("began", run.global_step)) / run.total_steps',
        "resuming",
        "learning rate went",
    ),
    "stale-memory": (
        "ppo_atari_lstm",
        "noise, memory, starts)\n        memory =",
        "noise, memory, starts & False)\n        memory =",
        "memory",
        "clear its state",
    ),
}
CRASH = ("ppo_continuous", "advantages[t] += carry[t]", "advantages[t] += carried[t]")


def verdicts(capsys, *words):
    status = check.main([*map(str, words)])
    output = capsys.readouterr().out
    found = re.findall(r"^(pass|FAIL|skip)  (\S+) +(.*)", output, re.MULTILINE)
    assert status == ("FAIL" in output), output
    return {name: (outcome, detail) for outcome, name, detail in found}


def edit(script, right, wrong):
    source = (ROOT / "algos" / f"{script}.py").read_text()
    count = source.count(right)
    if count != 1:
        pytest.fail(f"{script}.py has {right!r} {count} times, not once. Update this bug to fit the script.")
    Path("my fork.py").write_text(source.replace(right, wrong))
    return Path("my fork.py")


def plant(bug):
    script, right, wrong, probe, words = BUGS[bug]
    return edit(script, right, wrong), probe, words


@pytest.mark.parametrize("bug", [*BUGS, "crash"])
def test_every_bug_can_still_be_planted(bug):
    """This trains nothing, so an edit of a script that leaves a bug behind shows at once."""
    script, right, wrong, *_ = BUGS.get(bug, CRASH)
    fork = ast.parse(edit(script, right, wrong).read_text())
    assert ast.dump(fork) != ast.dump(ast.parse((ROOT / "algos" / f"{script}.py").read_text()))


@pytest.mark.parametrize(
    ("size", "start", "stop", "resumed", "lost"),
    [
        (1, 0, 1, 0, True),
        (1, 0, 0.01, 0.03, False),  # one number may have wandered back
        (100, 0, 1, 0, True),
        (100, 0, 1, -1, True),  # initialised anew
        (100, 0, 1, 0.95, False),  # a copy that lagged
        (100, 0, 0, 1, False),  # it never learned
    ],
)
def test_what_counts_as_lost(size, start, stop, resumed, lost):
    assert is_lost(*(torch.full([size], float(x)) for x in (start, stop, resumed))) == lost


def speed(quick=False, slow=False):
    return [] if quick else pytest.mark.slow if slow else pytest.mark.long


@pytest.mark.parametrize(
    ("script", "seed"),
    [
        pytest.param(script, seed, marks=speed(slow=seed == 1 and script not in COSTLY))
        for seed in (1, 2, 3)
        for script in SCRIPTS
    ],
)
def test_every_script_passes(script, seed, capsys):
    found = verdicts(capsys, ROOT / "algos" / f"{script}.py", "--seed", seed)
    assert {name for name, (outcome, _) in found.items() if outcome == "pass"} == {*PROBES} - (
        set() if script in ("ppo_atari_lstm", "ppo_multimodal") else {"memory"}
    ), found


@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=speed(bug in ("limit-ends", "clipped-log"), True)) for bug in BUGS]
)
def test_a_bug_fails_its_probe(bug, capsys):
    path, probe, words = plant(bug)
    outcome, detail = verdicts(capsys, path, "--only", probe)[probe]
    assert outcome == "FAIL" and words in detail, detail


@pytest.mark.long
@pytest.mark.parametrize("bug", BUGS)
def test_a_whole_check_blames_the_bug_and_nothing_else(bug, capsys):
    path, probe, words = plant(bug)
    failed = {name: detail for name, (outcome, detail) in verdicts(capsys, path).items() if outcome == "FAIL"}
    assert [*failed] == [probe] and words in failed[probe], failed


@pytest.mark.parametrize(
    ("settings", "action", "chance"),
    [
        ({}, 0.01, 1),
        ({"blur": 0.5}, 0.25, 0.75),
        ({"blur": 0.5}, -0.5, 0),
        ({"blur": 0.5, "discrete": True}, 0, 0),
    ],
)
def test_blur_makes_a_faint_action_a_toss_of_a_coin(settings, action, chance):
    env = Cues(**settings)
    env.reset(seed=1)
    assert sum(env.says_yes(action) for _ in range(2000)) / 2000 == pytest.approx(chance, abs=0.03)


@pytest.mark.slow
def test_a_failure_keeps_what_depends_on_it_from_being_blamed(capsys):
    path, *_ = plant("sign")
    found = verdicts(capsys, path, "--only", "learning", "termination", "--out-dir", "kept")
    assert (found["learning"][0], found["termination"]) == ("FAIL", ("skip", "it needs learning to pass"))
    assert Path("kept/learning-longer/result.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("declaration", "outcome", "words"),
    [
        ("", "FAIL", "another curve"),
        ("TRAITS = {}", "FAIL", "another curve"),
        ("TRAITS = {'asynchronous': True}", "pass", "the curve may differ"),
    ],
    ids=["guessed", "declared", "asynchronous"],
)
def test_only_asynchrony_excuses_a_curve_that_does_not_repeat(declaration, outcome, words, capsys):
    """A flag with "queue" in its name does not."""
    path, *_ = plant("unseeded")
    source = path.read_text().replace("\nTRAITS", "\nUNUSED_TRAITS")
    source, count = re.subn(r"^    seed: ", "    queue_weight: float = 1.0\n    seed: ", source, count=1, flags=re.M)
    assert count == 1
    path.write_text(f"{source}\n{declaration}\n")
    verdict, detail = verdicts(capsys, path, "--only", "seeding", "--", "--queue-weight=2")["seeding"]
    assert verdict == outcome and words in detail, detail


def test_a_crash_is_a_failure_with_its_error(capsys):
    assert check.main([str(edit(*CRASH))]) == 1
    assert "cannot train one batch: NameError: name 'carried'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "no script at missing.py"),
        (["empty.py"], "cannot import Args from empty.py"),
        (["typo.py"], "in the TRAITS of typo.py, 'memroy' is unknown"),
        ([SCRIPT, "--", "--env-id=Hopper-v4"], "sets --env-id itself"),
        ([SCRIPT, "--out-dir", "."], "is not empty"),
    ],
)
def test_refusals(words, message):
    Path("empty.py").touch()
    Path("typo.py").write_text("import dataclasses\n@dataclasses.dataclass\nclass Args: ...\nTRAITS = {'memroy': True}")
    with pytest.raises(ToolError, match=message):
        check.main([*map(str, words)])


def test_a_signal_leaves_nothing_running():
    process = start("-m", "benchmark.check", SCRIPT, "--patience", 1000, "--out-dir", "kept")
    wait_for(Path("kept/learning/metrics.jsonl").exists, process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    assert process.wait(10) == 143 and children and not psutil.wait_procs(children, timeout=10)[1]
