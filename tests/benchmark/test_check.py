"""benchmark.check passes the scripts, and names the bugs that are planted in copies of them."""

import ast
import re
import signal
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, SCRIPT, start, wait_for

from benchmark.check import __main__ as check
from benchmark.check.probes import PROBES
from benchmark.common.cli import ToolError
from benchmark.probe_envs import Cues

SCRIPTS = sorted(path.stem for path in (ROOT / "algos").glob("*_*.py") if path.stem != "__init__")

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
    "no-offset": ("ppo_discrete", " + xp.asarray(self.first)", "", "action-bounds", "outside Discrete"),
    "no-normaliser": (
        "ppo_continuous",
        'agent.load_state_dict(checkpoint["agent"])',
        'agent.load_state_dict({k: v for k, v in checkpoint["agent"].items() if "norm" not in k}, strict=False)',
        "saved-policy",
        "normaliser",
    ),
    "clipped-log": (
        "ppo_continuous",
        "is_atari else rewards\n",
        "is_atari else np.sign(rewards)\n",
        "logs",
        "as 7.0, not 21",
    ),
    "lost-episodes": (
        "ppo_continuous",
        "{} if cut[i] else",
        "{} if cut[i] or i != game_over.argmax() else",
        "logs",
        "end together lost",
    ),
    "seed-plus-i": (
        "ppo_continuous",
        'derive_seeds(args.seed, "train", self.global_step, n=self.args.num_envs)',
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
    "stale-memory": ("ppo_atari_lstm", "memory.masked_fill(starts, 0))", "memory)", "memory", "clear its state"),
    "early-normaliser": (
        "ppo_continuous",
        ".log_prob(rollout.actions).detach()\n",
        ".log_prob(rollout.actions).detach()\n                    agent.obs_norm.update(rollout.obs[rollout.real])\n",
        "ratio",
        "not 1 at a learning rate of 0",
    ),
    "clipped-actions": (
        "ppo_continuous",
        "policy.log_prob(batch.actions)",
        "policy.log_prob(batch.actions.clamp(-1, 1))",
        "ratio",
        "not 1 at a learning rate of 0",
    ),
    "clip-max": ("ppo_continuous", "-torch.min(ratio", "-torch.max(ratio", "clipping", "take the minimum"),
    "no-clip": (
        "ppo_discrete",
        "ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)",
        "ratio",
        "clipping",
        "take the minimum",
    ),
    "fresh-log-probs": (
        "ppo_continuous",
        "rollout.actions[real], log_probs[real],",
        "rollout.actions[real], agent.policy(obs).log_prob(rollout.actions)[real],",
        "clipping",
        "computed anew",
    ),
    "averaged": (
        "ppo_continuous",
        "(z * z).sum(-1) - (self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)",
        "(z * z).mean(-1) - (self.log_std + 0.5 * math.log(2 * math.pi)).mean(-1)",
        "joint-actions",
        "not averaged",
    ),
    "entropy-sign": ("ppo_continuous", "- args.ent_coef *", "+ args.ent_coef *", "entropy", "right sign"),
    "entropy-sign-discrete": ("ppo_discrete", "- args.ent_coef *", "+ args.ent_coef *", "entropy", "right sign"),
    "shuffled-apart": (
        "ppo_continuous",
        "log_probs[real], advantages,",
        "log_probs[real], advantages[torch.randperm(len(advantages))],",
        "learning",
        "line up",
    ),
}
QUICK = {"early-normaliser", "clip-max", "fresh-log-probs", "averaged", "entropy-sign"}
COSTLY = {"sign", "no-end", "reset-obs", "last-reward", "no-gamma", "no-offset", "stale-memory", "second-optimiser"}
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


def speed(quick=False, slow=False):
    return [] if quick else pytest.mark.slow if slow else pytest.mark.long


def probes_for(script):
    is_ppo = "ppo" in script
    fits = {
        "ratio": is_ppo,
        "clipping": is_ppo,
        "joint-actions": is_ppo and "atari" not in script,
        "entropy": is_ppo or script in ("a2c_continuous", "acktr_continuous", "ga3c_atari"),
        "memory": script in ("ppo_atari_lstm", "ppo_multimodal"),
    }
    return {name for name in PROBES if fits.get(name, True)}


@pytest.mark.parametrize(
    ("script", "seed"),
    [
        pytest.param(script, seed, marks=speed(slow=(script, seed) == ("ppo_continuous", 1)))
        for seed in (1, 2, 3)
        for script in SCRIPTS
    ],
)
def test_every_script_passes(script, seed, capsys):
    found = verdicts(capsys, ROOT / "algos" / f"{script}.py", "--seed", seed)
    assert {name for name, (outcome, _) in found.items() if outcome == "pass"} == probes_for(script), found


@pytest.mark.parametrize("bug", [pytest.param(bug, marks=speed(bug in QUICK, bug not in COSTLY)) for bug in BUGS])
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
def test_asynchrony_excuses_a_curve_that_does_not_repeat(capsys):
    path, *_ = plant("unseeded")
    path.write_text(path.read_text().replace("\nTRAITS = {", '\nTRAITS = {"asynchronous": True, '))
    verdict, detail = verdicts(capsys, path, "--only", "seeding")["seeding"]
    assert verdict == "pass" and "the curve may differ" in detail, detail


def test_a_probe_cannot_judge_what_is_not_logged(capsys):
    path = edit("ppo_continuous", '"entropy": entropy, ', "")
    assert verdicts(capsys, path, "--only", "entropy") == {"entropy": ("skip", "it does not log losses/entropy")}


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
        ([SCRIPT, "--only", "ratios"], "some of these probes: learning, logs"),
        ([SCRIPT, "--only"], "some of these probes"),
        ([SCRIPT, "--gamma=0.5"], "flags go after --"),
        ([SCRIPT, "--out-dir", "."], "is not empty"),
    ],
)
def test_refusals(words, message):
    Path("empty.py").touch()
    Path("typo.py").write_text("import dataclasses\n@dataclasses.dataclass\nclass Args: ...\nTRAITS = {'memroy': True}")
    with pytest.raises(ToolError, match=message):
        check.main([*map(str, words)])


@pytest.mark.slow
def test_a_signal_leaves_nothing_running():
    process = start("-m", "benchmark.check", SCRIPT, "--patience", 1000, "--out-dir", "kept")
    wait_for(Path("kept/learning/metrics.jsonl").exists, process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    assert process.wait(10) == 143 and children and not psutil.wait_procs(children, timeout=10)[1]
