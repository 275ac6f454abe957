"""--all: score every kept policy on the same seeds, choose each run's best, and score that on fresh seeds."""

import json
import shutil
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.common.cli import ToolError
from benchmark.common.kept_policies import EVAL_RETURN, KEPT_FOLDER, KEPT_SCORES, best_row, file_digest, kept_policies
from benchmark.common.locks import locked
from benchmark.common.run_directories import UnusableRunError, find_run_dirs, read_config, read_rows, reading
from benchmark.common.scripts import load_script
from benchmark.common.tables import Entry, MeanAndStd, Table
from benchmark.evaluate.cache import ReturnsCache, cache_key, current_env_source, package_versions
from benchmark.evaluate.episodes import Settings, describe, play

SELECTION_SEED = 1_000_000  # not a run's own, so that the usual evaluation of the best policy is a fresh one
BEST = "best.pt"
CACHE = "played.jsonl"


def fresh_seed(run_seed: int, selection_seed: int) -> int:
    """That of the run's final evaluation, so that the two compare, unless the best policy was chosen on it."""
    return run_seed + 1 if run_seed == selection_seed else run_seed


class KeptRun:
    """Plays a run's kept policies, unless the cache has their returns."""

    def __init__(self, run_dir: Path, scripts: dict[str, Any]) -> None:
        self.dir = run_dir
        self.scripts = scripts  # by digest, since the runs of a sweep share theirs
        with reading("config.json"):
            args = read_config(run_dir)["args"]
            self.seed, env_id, env_kwargs = int(args["seed"]), str(args["env_id"]), args.get("env_kwargs")
        with reading("script.py"):
            self.source = file_digest(run_dir / "script.py")
        self.env_source = current_env_source(env_id)
        self.context = [self.source, env_id, env_kwargs, self.env_source, package_versions()]
        self.cache = ReturnsCache(run_dir / KEPT_FOLDER / CACHE)

    def returns(self, policy: Path, digest: str, settings: Settings) -> list[float]:
        key = cache_key(self.context, digest, settings)
        if key not in self.cache.returns:
            if self.source not in self.scripts:
                import torch

                torch.set_num_threads(1)
                self.scripts[self.source] = load_script(self.dir / "script.py")
            self.cache.add(key, play(self.scripts[self.source], policy, settings))
        return self.cache.returns[key]

    def wall_times(self, steps: list[int]) -> list[float]:
        with reading("metrics.jsonl"):
            log = [(row["global_step"], row["wall_time"]) for row in read_rows(self.dir / "metrics.jsonl")]
        logged_steps, seconds = np.array([(0, 0), *log], float).T
        return np.interp(steps, logged_steps, seconds).tolist()


def store(run_dir: Path, rows: list[dict[str, Any]], best: Path) -> None:
    """Replace the scores and best.pt whole, in an order that never leaves a best.pt that other scores chose."""
    folder = run_dir / KEPT_FOLDER
    shutil.copyfile(best, folder / ".best.partial")
    (folder / ".scores.partial").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    (folder / BEST).unlink(missing_ok=True)
    shutil.move(folder / ".scores.partial", run_dir / KEPT_SCORES)
    (folder / ".best.partial").replace(folder / BEST)


def evaluate_run(run: KeptRun, settings: Settings) -> list[Entry]:
    """Store the run's scores, and return its row of the summary."""
    policies = kept_policies(run.dir)
    rows: list[dict[str, Any]] = []
    for (step, policy), wall_time in zip(policies.items(), run.wall_times(list(policies))):
        digest = file_digest(policy)
        returns = run.returns(policy, digest, settings)
        print(f"  step {step}: {describe(returns, settings.deterministic)}", flush=True)
        row = {"global_step": step, "wall_time": wall_time, EVAL_RETURN: statistics.mean(returns), "returns": returns}
        rows.append(row | {"settings": settings._asdict(), "env_source": run.env_source, "sha256": digest})

    best = best_row(rows)
    policy = policies[best["global_step"]]
    best["fresh_seed"] = fresh_seed(run.seed, best["settings"]["seed"])
    best["fresh_returns"] = run.returns(policy, best["sha256"], settings._replace(seed=best["fresh_seed"]))
    store(run.dir, rows, policy)
    return [str(run.dir), len(rows), best["global_step"], MeanAndStd(best["fresh_returns"])]


def evaluate_all(root: Path, settings: Settings) -> None:
    """A run that cannot be evaluated does not hold up the others, and is named at the end."""
    if settings.seed is None:
        settings = settings._replace(seed=SELECTION_SEED)
    settings = settings._replace(env_kwargs=settings.env_kwargs or None)
    found = find_run_dirs([root])
    run_dirs = [run_dir for run_dir in found if kept_policies(run_dir)]
    if not run_dirs:
        raise ToolError(f"no run at or below {root} has kept policies. Train with --keep-every STEPS.")
    table = Table(
        ["run", "policies", "best step", "return on fresh seeds"],
        caption="Mean ± standard deviation over episodes that played no part in choosing the best policy. "
        f"That policy is copied to {KEPT_FOLDER}/{BEST} in its run directory.",
    )
    scripts: dict[str, Any] = {}
    failures = []
    for run_dir in run_dirs:
        print(run_dir, flush=True)
        try:
            with locked(run_dir / KEPT_FOLDER / ".lock", wait=True):
                table.rows.append(evaluate_run(KeptRun(run_dir, scripts), settings))
        except (ToolError, UnusableRunError) as reason:
            failures.append(f"\n  {run_dir}: {reason}")
    if table.rows:
        print("\n" + table.markdown())
    for run_dir in sorted({*found} - {*run_dirs}):
        print(f"Left out {run_dir}: it has no kept policies")
    if failures:
        raise ToolError("these runs could not be evaluated:" + "".join(failures))
