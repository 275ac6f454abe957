"""--eval-every, the early stops that rest on it, and the check of --eval-env-kwargs."""

import contextlib
import copy
import math
import random
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmark.extras.curriculum import last_row
from benchmark.extras.kept_policies import Period, set_aside, write_policy

SELECTION_SEED = 1_000_000  # not a run's own, so that its final evaluation plays episodes that chose nothing
RETURN, SUCCESS = "eval/episodic_return", "eval/success_rate"
PROBE_STEPS = 32


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """What is drawn or seeded in this block leaves the global generators as they were."""
    with contextlib.ExitStack() as restore, torch.random.fork_rng([device] if device.type == "cuda" else []):
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        yield


def evaluation_args(args: Any, script: Any) -> Any:
    return replace(args, env_kwargs=script.laid_over(args.env_kwargs, args.eval_env_kwargs))


def check_env_kwargs(run: Any, script: Any) -> None:
    try:
        spaces = script.read_spaces(evaluation_args(run.args, script))
    except ValueError as error:
        raise script.UsageError(f"with --eval-env-kwargs laid over --env-kwargs, {error}") from error
    if spaces != run.spaces:
        raise script.UsageError(f"--eval-env-kwargs must not change the spaces, as from {run.spaces} to {spaces}.")


def check_room(run: Any, script: Any) -> None:
    """Open the environments of an evaluation beside those of training, and refuse if that fails or disturbs them."""
    args, spaces = run.args, copy.deepcopy(run.spaces)  # which learn from the first observation
    policy, seeds = script.Policy(args, spaces, True).requires_grad_(False), list(range(args.num_envs))
    advice = "Use --keep-every, and benchmark.evaluate --all afterwards."

    def step(envs: Any) -> bytes:
        arrays = {entry.name: torch.tensor(entry.find(envs.raw_obs)) for entry in policy.entries}
        size = getattr(policy, "memory_size", 0)
        actions = policy(arrays, torch.zeros(len(envs.obs), size))[0] if size else policy(arrays)
        return b"".join(np.asarray(column).tobytes() for column in envs.step(actions.numpy()))

    def trace(steps: int, has_company: bool) -> list[bytes]:
        script.seed_globals("probe")
        with contextlib.ExitStack() as stack:
            envs = stack.enter_context(contextlib.closing(script.Envs(args, spaces, seeds)))
            seen = [step(envs) for _ in range(steps // 4)]
            try:
                if has_company:
                    few = seeds[: min(args.eval_episodes, 32)]
                    with generators_kept(run.device), contextlib.closing(script.Envs(beside, spaces, few)) as others:
                        step(others)
            except Exception as error:
                cause = f"--eval-every needs instances beside those that train, and they fail ({error})"
                raise script.UsageError(f"{cause}. {advice}") from error
            return seen + [step(envs) for _ in range(steps)]

    beside = evaluation_args(args, script)
    steps = PROBE_STEPS if args.num_envs == 1 else 0  # instances that share a simulator can only train alone
    disturbed = trace(steps, True)
    if steps and disturbed != (alone := trace(steps, False)) and alone == trace(steps, False):
        raise script.UsageError(f"--eval-every would disturb training: the instances share one simulator. {advice}")


def attach(run: Any, script: Any) -> None:
    args, budget = run.args, run.total_steps
    targets = {RETURN: args.stop_at_return, SUCCESS: args.stop_at_success}
    targets = {name: target for name, target in targets.items() if target is not None}
    if not args.eval_every:
        raise script.UsageError("--stop-at-return and --stop-at-success need evaluations. Add --eval-every STEPS.")
    if not args.eval_episodes:
        raise script.UsageError("--eval-every plays --eval-episodes episodes each time. Make that 1 or more.")
    if not script.envpool_task(args):
        check_room(run, script)
    period, best_path, draft = Period(run, args.eval_every), run.path / "checkpoints/best.pt", run.path / ".draft.pt"
    best, best_is_left_behind, has_reached = [-math.inf], False, False

    def stop_if_reached(row: dict[str, Any]) -> None:
        nonlocal has_reached
        if has_reached := any(row.get(name, -math.inf) >= target for name, target in targets.items()):
            run.total_steps, run.saved_at = run.global_step, -math.inf  # saved with this row, so a resume stops too
            run.bar.write(f"The evaluation at step {run.global_step:,} of {budget:,} reached the target.")

    def begin() -> None:
        nonlocal best, best_is_left_behind
        with contextlib.suppress(script.UsageError, script.RunError):  # there is none, or it is damaged
            policy = script.load_run(best_path)[1]
            best, best_is_left_behind = policy.get("rank", best), policy["progress"]["global_step"] > run.global_step
        stop_if_reached(last_row(run))

    def evaluate(row: dict[str, Any]) -> None:
        nonlocal best, best_is_left_behind
        if not period.is_over():
            return
        started_at = time.perf_counter()
        try:
            write_policy(run, script, draft)
            with generators_kept(run.device):
                scores = script.score_policy(draft, args.eval_episodes, SELECTION_SEED + (args.seed == SELECTION_SEED))
        finally:
            draft.unlink(missing_ok=True)
        run.started_at += time.perf_counter() - started_at
        row[RETURN], run.next_row = scores["eval_return"], 0
        if "eval_success_rate" in scores:
            row[SUCCESS] = scores["eval_success_rate"]
        rank = [row.get(SUCCESS, 0.0) if SUCCESS in targets else 0.0, row[RETURN]]
        if rank >= best:
            if best_is_left_behind:
                set_aside(best_path)
            write_policy(run, script, best_path, rank=rank)
            best, best_is_left_behind = rank, False
        if SUCCESS in targets and SUCCESS not in row:
            warnings.warn("--stop-at-success waits for an `is_success` or `success` in the task's info.", stacklevel=1)
        stop_if_reached(row)

    run.listeners["start"].append(begin)
    run.listeners["batch"].append(evaluate)
    run.listeners["result"].append(lambda result: result.update({"stopped_early": has_reached} if targets else {}))
