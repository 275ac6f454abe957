"""--all: score every kept policy on the same seeds, choose each run's best, and score that on fresh seeds."""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.adapters import source_hash
from benchmark.common import kept_policies as kept
from benchmark.common.cli import ToolError
from benchmark.common.files import write_whole
from benchmark.common.locks import locked
from benchmark.common.run_directories import UnusableRunError, find_run_dirs, read_config, read_rows, reading
from benchmark.common.scripts import load_script, script_of
from benchmark.common.tables import Entry, MeanAndStd, Table
from benchmark.evaluate.cache import ScoreCache, cache_key
from benchmark.evaluate.episodes import Settings, describe, play
from benchmark.extras.evaluation import SELECTION_SEED
from benchmark.extras.kept_policies import set_aside


class KeptRun:
    """Plays a run's kept policies, unless the cache has their scores."""

    def __init__(self, run_dir: Path, scripts: dict[str, Any], overrides: dict[str, Any]) -> None:
        self.dir, self.scripts = run_dir, scripts  # the latter by digest, since the runs of a sweep share theirs
        with reading("config.json"):
            self.args = args = read_config(run_dir)["args"]
            self.seed, env_id = int(args["seed"]), str(args["env_id"])
            trained, evaluated = ({**(args.get(name) or {})} for name in ("env_kwargs", "eval_env_kwargs"))
        with reading("script.py"):
            self.source = kept.file_digest(script_of(run_dir))
        self.env_source = None
        with contextlib.suppress(ValueError, ImportError), contextlib.chdir(Path.cwd()):  # for the script to explain
            self.env_source = (source_hash(env_id, trained | evaluated | overrides) or "")[:8] or None
        self.context = [self.source, env_id, trained, evaluated, self.env_source]
        self.cache = ScoreCache(run_dir / kept.KEPT_FOLDER / "played.jsonl")

    def scores(self, policy: Path, digest: str, settings: Settings) -> dict[str, Any]:
        key = cache_key(self.context, digest, settings)
        if key not in self.cache.scores:
            if self.source not in self.scripts:
                self.scripts[self.source] = load_script(script_of(self.dir))
            self.cache.add(key, play(self.scripts[self.source], policy, settings))
        return self.cache.scores[key]

    def wall_times(self, steps: list[int]) -> list[float]:
        with reading("metrics.jsonl"):
            log = [(row["global_step"], row["wall_time"]) for row in read_rows(self.dir / "metrics.jsonl")]
        logged_steps, seconds = np.array([(0, 0), *log], float).T
        return np.interp(steps, logged_steps, seconds).tolist()

    def store(self, rows: list[dict[str, Any]], best: Path) -> None:
        """Replace the scores and best.pt whole, in an order that never leaves a best.pt that other scores chose."""
        copy = best.with_name(kept.BEST)
        belongs_to_training = self.args.get("eval_every") and not (self.dir / "result.json").exists()
        if copy.exists() and not belongs_to_training:
            is_a_copy = kept.file_digest(copy) in [row["sha256"] for row in rows]
            (Path.unlink if is_a_copy else set_aside)(copy)
        write_whole(self.dir / kept.KEPT_SCORES, "".join(json.dumps(row) + "\n" for row in rows).encode())
        if not belongs_to_training:
            write_whole(copy, best.read_bytes())


def evaluate_run(run: KeptRun, settings: Settings) -> list[Entry]:
    """Store the run's scores, and return its row of the summary."""
    policies = kept.kept_policies(run.dir)
    rows: list[dict[str, Any]] = []
    for (step, policy), wall_time in zip(policies.items(), run.wall_times(list(policies))):
        digest = kept.file_digest(policy)
        row = {"global_step": step, "wall_time": wall_time} | run.scores(policy, digest, settings)
        print(f"  step {step}: {describe(row, settings.deterministic)}", flush=True)
        rows.append(row | {"settings": settings._asdict(), "env_source": run.env_source, "sha256": digest})

    # The fresh seed is that of the run's final evaluation, so that the two compare, unless it chose the best.
    best, fresh_seed = kept.best_row(rows), run.seed + (run.seed == settings.seed)
    fresh = run.scores(policies[best["global_step"]], best["sha256"], settings._replace(seed=fresh_seed))
    best.update(fresh_seed=fresh_seed, fresh_returns=fresh["returns"])
    run.store(rows, policies[best["global_step"]])
    rate = f"{fresh[kept.EVAL_SUCCESS]:.0%}" if kept.EVAL_SUCCESS in fresh else ""
    return [str(run.dir), len(rows), best["global_step"], MeanAndStd(fresh["returns"]), rate]


def evaluate_all(root: Path, settings: Settings) -> None:
    """A run that cannot be evaluated does not hold up the others, and is named at the end."""
    settings = settings._replace(seed=SELECTION_SEED if settings.seed is None else settings.seed)
    found = find_run_dirs([root])
    if not (run_dirs := [run_dir for run_dir in found if kept.kept_policies(run_dir)]):
        raise ToolError(f"no run at or below {root} has kept policies. Train with --keep-every STEPS.")
    scripts: dict[str, Any] = {}
    rows, failures = [], []
    for run_dir in run_dirs:
        print(run_dir, flush=True)
        try:
            with locked(run_dir / kept.KEPT_FOLDER / ".lock", wait=True):
                rows.append(evaluate_run(KeptRun(run_dir, scripts, settings.env_kwargs or {}), settings))
        except (ToolError, UnusableRunError) as reason:
            failures.append(f"\n  {run_dir}: {reason}")
    if rows:
        columns = ["run", "policies", "best step", "return on fresh seeds", "success rate"]
        width = len(columns) - (not any(row[-1] for row in rows))
        caption = "Mean ± standard deviation over episodes that played no part in choosing the best policy."
        print("\n" + Table(columns[:width], [row[:width] for row in rows], caption=caption).markdown())
    for run_dir in sorted({*found} - {*run_dirs}):
        print(f"Left out {run_dir}: it has no kept policies")
    if failures:
        raise ToolError("these runs could not be evaluated:" + "".join(failures))
