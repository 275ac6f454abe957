"""The probes of benchmark.check. Each returns what it saw if that is right, and raises a diagnosis if not."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmark.check.script_under_test import IN_PROCESS, RunFailedError, ScriptUnderTest, stack
from benchmark.common.cli import TERMINATED
from benchmark.common.run_directories import EPISODES, RETURN, read_config, read_metrics, read_result
from benchmark.probe_envs import Cues, Recall, Wage

YES, NO = True, False
SURE = 0.75  # how often a sampled policy must make the right choice. Chance is 0.5.
RETRY = 4  # times the steps, for a second attempt
BLUR = 0.5  # of the line between yes and no, for a script with fixed noise
LEARNED, LOSING = 6.5, 3  # of the 8 points in Cues, where chance is 4
MAX_LOSS_ON_LOADING, MAX_LOSS_ON_RESUMING = 1, 1.5  # likewise
MAX_SQUARED_ERROR = 0.1  # of the best action in Bounds
MEMORY_SIZE = 32  # for a script whose memory is optional
INTERRUPT_AT = 0.8  # of a run
KL, ENTROPY = "losses/approx_kl", "losses/entropy"
ROUNDING = 1e-5  # of a log-probability in float32
# Under these flags only gradient steps move the policy, and the weights that played a batch are those that learn.
STEADY: dict[str, Any] = dict(overlap=False, noise_decay=0, mixed_precision=False)
# And under these, each epoch on the only batch is one step of plain Adam on the policy's objective.
ONE_BATCH: dict[str, Any] = dict(total_timesteps=1, num_minibatches=1, estimate_every=1, ent_coef=0, vf_coef=0)
ONE_BATCH |= STEADY | dict(muon=False, soap=False, desired_kl=0, target_kl=1e9, ppo_clip=True)


class FaultError(Exception):
    """What went wrong, and the likeliest cause."""


class UnlearnedError(FaultError):
    """A fault, unless more training cures it."""


class UnjudgedError(Exception):
    """The probe can tell nothing about this script."""


def patiently(script: ScriptUnderTest, name: str, env: str, judge: Callable[[Path], str], **flags: Any) -> str:
    """A wrong choice may only be slow learning, so it counts once a longer run has made it too."""
    try:
        return judge(script.train(name, env, **flags))
    except UnlearnedError:
        return judge(script.train(f"{name}-longer", env, total_timesteps=RETRY * script.steps, **flags))


def choices(script: ScriptUnderTest, name: str, env: str, right: dict[str, tuple[bool, str]], **flags: Any) -> str:
    """`right` has the right answer in each state, and the diagnosis for the other."""

    def judge(run_dir: Path) -> str:
        yes_share = script.play(run_dir, env).yes_share
        shares = {state: yes_share[state] if yes else 1 - yes_share[state] for state, (yes, _) in right.items()}
        worst = min(shares, key=lambda state: shares[state])
        if shares[worst] < SURE:
            raise UnlearnedError(f"{right[worst][1]} (right choice: {shares[worst]:.0%})")
        return f"right choice: {shares[worst]:.0%}"

    # If every action on the right side of 0 paid alike, nothing would move a deterministic policy clear of its noise.
    env_kwargs = {"blur": BLUR} if script.traits.fixed_noise else None
    return patiently(script, name, env, judge, env_kwargs=env_kwargs, **flags)


def train_return(run_dir: Path) -> float:
    return read_result(run_dir)["train_return"] or 0


def column(rows: list[dict[str, Any]], name: str) -> list[Any]:
    return [row[name] for row in rows if name in row]


def logs(script: ScriptUnderTest) -> str:
    run_dir = script.train("logs", "Wage", total_timesteps=2048)
    result = read_result(run_dir)
    games = [row for row in read_metrics(run_dir) if RETURN in row]
    if not games:
        raise FaultError(f"no row has {RETURN}: are finished episodes logged?")
    length, points = Wage.LENGTH, Wage.LENGTH * Wage.PAY
    right = {
        "charts/episodic_length": (length, "is the step that only resets counted, or the counter not cleared?"),
        RETURN: (points, "are rewards clipped, scaled or dropped before they are summed, or the sum not cleared?"),
        "charts/average_reward": (Wage.PAY, "is it the return over the length?"),
    }
    for name, (value, question) in right.items():
        if wrong := [row.get(name) for row in games if not np.isclose(row.get(name, np.nan), value)]:
            raise FaultError(f"logs {name} as {wrong[0]}, not {value}: {question}")
    for name, values in (("train_return", [result["train_return"]]), ("eval_returns", result["eval_returns"])):
        if not values or None in values or not np.allclose(values, points):
            raise FaultError(f"reports {name} as {result[name]}, not {points}: are these the task's own rewards?")
    count, steps = sum(column(games, EPISODES)), result["global_step"]
    unfinished = read_config(run_dir)["args"]["num_envs"]  # at most
    if not steps / length - unfinished <= count <= steps / length:
        question = "are episodes that end together lost, or resets counted as steps?"
        raise FaultError(f"logs {count} episodes of {length} steps in {steps} steps: {question}")
    return f"{count} episodes, each {points} points in {length} steps"


def learning(script: ScriptUnderTest) -> str:
    def judge(run_dir: Path) -> str:
        score = train_return(run_dir)
        if score < LOSING:
            raise UnlearnedError(f"learns to lose, scoring {score:.1f} of 8: is a sign flipped in the loss?")
        if score < LEARNED:
            question = "do gradients reach the policy, and do advantages, actions and observations line up?"
            raise UnlearnedError(f"scores {score:.1f} of 8, where chance is 4: {question}")
        return f"scores {score:.1f} of 8"

    return patiently(script, "learning", "Cues", judge)


def saved_policy(script: ScriptUnderTest) -> str:
    def judge(run_dir: Path) -> str:
        trained = train_return(run_dir)
        loaded = script.play(run_dir, "Faint", deterministic=True).mean_return
        if trained < LEARNED:
            raise UnlearnedError
        seen = f"scores {trained:.1f} in training and {loaded:.1f} once loaded"
        if loaded < trained - MAX_LOSS_ON_LOADING:
            raise FaultError(f"{seen}: does load_policy restore the weights and the normaliser, and use them?")
        return seen

    try:
        return patiently(script, "saved-policy", "Faint", judge)
    except UnlearnedError:
        raise UnjudgedError("it does not learn from faint observations, so it seems to have no normaliser") from None


def terminal_reward(script: ScriptUnderTest) -> str:
    diagnosis = "ignores a reward on the terminal step: is that reward masked, or the last step dropped?"
    right = {"left": (NO, diagnosis), "right": (YES, diagnosis)}
    return choices(script, "terminal-reward", "LastReward", right)


def discounting(script: ScriptUnderTest) -> str:
    right = {"near": (YES, "takes 1 now over 4 a step later: does the next step's value count?")}
    if script.traits.objective == "discounted":
        right["far"] = (NO, "waits for a reward that --gamma makes worthless: is gamma applied?")
    else:
        right["far"] = (YES, "takes 1 now over 4 later, for the average reward: is something still discounted?")
    return choices(script, "discounting", "Discount", right, gamma=0.5)


def time_limits(script: ScriptUnderTest) -> str:
    diagnosis = "grabs a reward before the cut: are time limits bootstrapped, from the episode's last observation?"
    return choices(script, "time-limits", "TimeLimit", {"fork": (YES, diagnosis)})


def termination(script: ScriptUnderTest) -> str:
    diagnosis = "counts on rewards after the task has ended: is the next value zeroed at a termination?"
    return choices(script, "termination", "Termination", {"fork": (NO, diagnosis)})


def resets(script: ScriptUnderTest) -> str:
    """For the average reward a termination is a step like any other, so only a time limit separates episodes."""
    question = "acts for the next episode: is the advantage's sum cut"
    right = {"truncated": (YES, f"{question} at a time limit?")}
    if script.traits.objective == "discounted":
        right["terminated"] = (YES, f"{question} where an episode ends?")
    return choices(script, "resets", "Grudge", right)


def action_bounds(script: ScriptUnderTest) -> str:
    def judge(run_dir: Path) -> str:
        script.play(run_dir, "Bounds")  # a sampled action must be in bounds too
        squared_error = abs(script.play(run_dir, "Bounds", deterministic=True).mean_return)
        distance = squared_error**0.5
        if squared_error > MAX_SQUARED_ERROR:
            raise UnlearnedError(f"misses the best action by {distance:.2f}: are the bounds assumed centred?")
        return f"within {distance:.2f} of the best action"

    try:
        # Wide noise is clipped at the bounds, which pushes the best mean outwards.
        return patiently(script, "action-bounds", "Bounds", judge, init_noise=0.5)
    except (RunFailedError, ValueError) as error:
        if " is outside " not in str(error):
            raise
        *_, message = str(error).split("Error: ")
        raise FaultError(f"{message}: are actions clipped, and moved to the space's range?") from error


def answer_in_next_episode(script: ScriptUnderTest, run_dir: Path, cue: str) -> np.ndarray:
    """Show the policy a cue and a blank, and then ask the question as the start of another episode."""
    env = Recall(**script.spaces)
    with IN_PROCESS:
        policy = script.module.load_policy(run_dir, deterministic=True)
        for state, episode_start in ((cue, True), ("blank", False), ("question", True)):
            env.state = state
            action = policy(stack([env.present(reward=0)]), np.array([episode_start]))
    return action


def memory(script: ScriptUnderTest) -> str:
    def judge(run_dir: Path) -> str:
        score = train_return(run_dir)
        if score < SURE:
            raise UnlearnedError(f"recalls {score:.0%} of cues: is the state carried from step to step, and trained?")
        after_left, after_right = (answer_in_next_episode(script, run_dir, cue) for cue in ("left", "right"))
        if not np.array_equal(after_left, after_right):
            raise FaultError("remembers the episode before: does load_policy clear its state at episode_start?")
        loaded = script.play(run_dir, "Recall").mean_return
        if loaded < SURE:
            raise FaultError(f"recalls {loaded:.0%} of cues once loaded: does load_policy keep its state?")
        return f"recalls {score:.0%} of cues, and none from another episode"

    is_off = not (script.traits.memory or script.command.mentions("--memory-size"))
    return patiently(script, "memory", "Recall", judge, **{"memory_size": MEMORY_SIZE} if is_off else {})


def train_seeded(script: ScriptUnderTest, name: str, seed: int) -> tuple[list[str], list[dict[str, float]]]:
    """The first random number of each environment, and the curve of returns and losses."""
    record = script.out_dir / f"{name}.txt"
    run_dir = script.train(name, "Seeded", {"record": str(record)}, seed=seed, total_timesteps=1024)
    curve = [{key: row[key] for key in row if key == RETURN or "losses/" in key} for row in read_metrics(run_dir)]
    return sorted(record.read_text().split()), curve


def seeding(script: ScriptUnderTest) -> str:
    streams, curve = train_seeded(script, "seeding", script.seed)
    streams_again, curve_again = train_seeded(script, "seeding-again", script.seed)
    adjacent_streams, _ = train_seeded(script, "seeding-next", script.seed + 1)
    if len(set(streams)) < len(streams):
        raise FaultError("two environments of a run play the same episodes: does each get a seed of its own?")
    if streams != streams_again:
        raise FaultError("the same seed gives other episodes: does --seed reach the environments?")
    if shared := len(set(streams) & set(adjacent_streams)):
        raise FaultError(f"adjacent seeds share {shared} environments: are these seeded with seed + i, or a constant?")
    if script.traits.asynchronous:
        return "one seed repeats its environments, and two share none (it is asynchronous, so the curve may differ)"
    if curve != curve_again:
        question = 'does --seed reach torch, NumPy and every other generator, or should TRAITS say "asynchronous"?'
        raise FaultError(f"the same seed gives another curve: {question}")
    return "one seed repeats itself, and two share no environment"


def has_optimiser(saved: Any) -> bool:
    return isinstance(saved, dict) and ("param_groups" in saved or any(map(has_optimiser, saved.values())))


def resuming(script: ScriptUnderTest) -> str:
    import torch

    from benchmark.check.learned_state import forgotten

    budget, num_envs = 2 * script.steps, 8
    fuse = script.out_dir / "fuse"
    fuse.touch()
    records = script.out_dir / "resuming-records"
    records.mkdir()
    env_kwargs = dict(fuse=str(fuse), records=str(records), after=int(INTERRUPT_AT * budget / num_envs / Cues.LENGTH))

    def train(expected_status: int) -> Path:
        flags = {"total_timesteps": budget, "num_envs": num_envs}
        return script.train("resuming", "Interrupted", env_kwargs, expected_status, **flags)

    # The environment interrupts the first attempt.
    try:
        run_dir = train(expected_status=TERMINATED)
    except RunFailedError as error:
        if fuse.exists():
            raise
        raise FaultError(f"SIGTERM gave exit status {error.status}, not 143: is the signal handled?") from error
    if not (run_dir / "checkpoint.pt").exists():
        raise FaultError("SIGTERM left no checkpoint: does the run save before it exits?")
    if not has_optimiser(torch.load(run_dir / "checkpoint.pt", map_location="cpu", weights_only=True)):
        raise FaultError("the checkpoint holds no optimiser: is it in the state that the run saves?")
    before = read_metrics(run_dir)

    # The second must go on where the first stopped.
    log = read_metrics(train(expected_status=0))
    after = log[len(before) :]
    steps = [row["global_step"] for row in log]
    keeps_old_rows = log[: len(before) - 1] == before[:-1]
    steps_rise = all(earlier < later for earlier, later in itertools.pairwise(steps))
    if not keeps_old_rows or not steps_rise or steps[-1] < budget:
        raise FaultError("the curve does not go on where it stopped: is global_step restored?")

    if lost := ", ".join(f"`{name}`" for name in forgotten(records)):
        raise FaultError(f"the resumed run lost what was learned in {lost}: is each in the `state` given to Run?")

    initial, stopped, resumed = (row["charts/learning_rate"] for row in (log[0], before[-1], after[0]))
    if stopped < 0.9 * initial and abs(resumed - initial) < abs(resumed - stopped):  # annealed, and started over
        raise FaultError(f"the learning rate went from {stopped:.2g} to {resumed:.2g}: does it follow global_step?")

    last_scores, next_score = column(before, RETURN)[-3:], column(after, RETURN)[0]
    last_score, last_step = last_scores[-1], before[-1]["global_step"]
    if np.mean(last_scores) - next_score > MAX_LOSS_ON_RESUMING:
        raise FaultError(f"the score fell from {last_score:.1f} to {next_score:.1f}: are all networks restored?")
    return f"stopped at step {last_step:,} with {last_score:.1f} of 8, and went on with {next_score:.1f}"


def logged(run_dir: Path, name: str) -> list[float]:
    if values := column(read_metrics(run_dir), name):
        return [np.inf if value is None else value for value in values]  # None is how the log writes an overflow
    raise UnjudgedError(f"it does not log {name}")


def ratio(script: ScriptUnderTest) -> str:
    """The normalisers go on moving, since that is a usual cause. Only an asynchronous actor's are bound to lag."""
    flags: dict[str, Any] = STEADY | (dict(norm_pixels=False) if script.traits.asynchronous else {})
    env = "Cues" if script.spaces["images"] else "Dials"  # a script for images may take only one action
    run_dir = script.train("ratio", env, learning_rate=0, total_timesteps=512, **flags)
    # The estimate of the first order shows a small error, whose square would be lost in rounding.
    error = max(map(abs, logged(run_dir, KL) + column(read_metrics(run_dir), "losses/old_approx_kl")))
    if error > ROUNDING:
        question = "do the old and new log-probabilities use the same formula, actions and normalised observations?"
        raise FaultError(f"the ratio is not 1 at a learning rate of 0, with a KL of {error:.2g}: {question}")
    return "1 at a learning rate of 0"


def clipping(script: ScriptUnderTest) -> str:
    def kl(name: str, clip_coef: float) -> float:
        return logged(script.train(name, "Cues", clip_coef=clip_coef, update_epochs=40, **ONE_BATCH), KL)[0]

    if (wide := kl("clipping-wide", 100)) < ROUNDING:
        raise FaultError("the ratio is still 1 after 40 epochs: are the old log-probabilities computed anew in each?")
    if (tight := kl("clipping-tight", 0.01)) > wide / 2:
        question = "does the objective take the minimum of the clipped and the unclipped term?"
        raise FaultError(f"a tight clip lets the policy move by a KL of {tight:.2g}, and none {wide:.2g}: {question}")
    return f"a tight clip holds the KL to {tight:.2g}, from {wide:.2g}"


def joint_actions(script: ScriptUnderTest) -> str:
    """Adam's first step moves each part of an action alike, so the KL grows with their number. A mean's does not."""
    runs = [script.train(f"joint-{n}", "Dials", {"count": n}, update_epochs=2, **ONE_BATCH) for n in (1, 32)]
    one, many = (logged(run_dir, KL)[0] for run_dir in runs)
    seen = f"a step has a KL of {one:.2g} with one action, and {many:.2g} with 32"
    if many < 5 * one:
        raise FaultError(f"{seen}: are log-probabilities summed over an action's parts, and not averaged?")
    return seen


def entropy(script: ScriptUnderTest) -> str:
    runs = [script.train(f"entropy-{x}", "Cues", ent_coef=x, total_timesteps=2048, **STEADY) for x in (0, 10)]
    without, with_bonus = (logged(run_dir, ENTROPY)[-1] for run_dir in runs)
    seen = f"ends at {with_bonus:.2f} with a large bonus, and at {without:.2f} with none"
    if with_bonus <= without or (script.spaces["discrete"] and with_bonus < 0):
        raise FaultError(f"{seen}: has the entropy the right sign, and is it subtracted from the loss?")
    return seen


def on_policy_with(flag: str) -> Callable[[ScriptUnderTest], bool]:
    return lambda script: flag in script.fields and not script.traits.off_policy


def takes_joint_actions(script: ScriptUnderTest) -> bool:
    return on_policy_with("clip_coef")(script) and not script.spaces["images"]


class Probe(NamedTuple):
    run: Callable[[ScriptUnderTest], str]
    needs: tuple[str, ...] = ()  # if one of these fails, a failure here would be blamed on the wrong cause
    fits: Callable[[ScriptUnderTest], bool] = lambda script: True


BASICS = ("learning", "saved-policy", "terminal-reward")
PROBES = {
    "learning": Probe(learning),
    "logs": Probe(logs),
    "saved-policy": Probe(saved_policy, needs=("learning",)),
    "seeding": Probe(seeding),
    "terminal-reward": Probe(terminal_reward, needs=("learning", "saved-policy")),
    "resuming": Probe(resuming),
    "action-bounds": Probe(action_bounds, needs=("learning", "saved-policy")),
    "discounting": Probe(discounting, needs=BASICS),
    "termination": Probe(termination, needs=BASICS),
    "resets": Probe(resets, needs=BASICS),
    "time-limits": Probe(time_limits, needs=(*BASICS, "discounting")),
    "ratio": Probe(ratio, fits=on_policy_with("update_epochs")),
    "clipping": Probe(clipping, needs=("learning", "ratio"), fits=on_policy_with("clip_coef")),
    "joint-actions": Probe(joint_actions, needs=("learning", "ratio", "clipping"), fits=takes_joint_actions),
    "entropy": Probe(entropy, needs=("learning",), fits=on_policy_with("ent_coef")),
    "memory": Probe(memory, needs=BASICS, fits=lambda script: script.traits.memory or "memory_size" in script.fields),
}
