"""Run directories written by hand, following the documented format."""

import json
from pathlib import Path


def write_run(
    path,
    score=100.0,
    *,
    source="# source",
    rows=10,
    finished=True,
    config=None,
    env_source=None,
    evaluations=None,
    stop_at=None,
    **args,
):
    """A run of 1,000 steps and 60 seconds whose return climbs linearly to `score`. It evaluates 10 higher.

    `evaluations` are success rates by step. At the step `stop_at` it reaches its target.
    """
    path = Path(path)
    path.mkdir(parents=True)
    args = dict(env_id="Hopper-v4", env_kwargs={}, seed=1, exp_name="ppo", total_timesteps=1000, gamma=0.99) | args
    config = {"format": 2, "args": args, "backend": "envpool", "env_source_sha256": env_source} | (config or {})
    (path / "config.json").write_text(json.dumps(config))
    (path / "script.py").write_text(source)
    steps = args["total_timesteps"]
    log = [
        {"global_step": steps * i // rows, "wall_time": 60 * i / rows, "charts/episodes": 1}
        | {"charts/episodic_return": score * i / rows, "charts/average_reward": score * i / rows / 100}
        for i in range(1, (rows if finished else rows * 4 // 10) + 1)
    ]
    for row in log:
        if row["global_step"] in (evaluations or {}):
            rate = evaluations[row["global_step"]]
            row |= {"eval/success_rate": rate, "eval/episodic_return": 10 * rate, "info/cost": 1 - rate}
    log = [row for row in log if row["global_step"] <= (stop_at or steps)]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))
    if finished:
        outcome = dict(
            global_step=stop_at or steps, wall_time=60, train_return=score, eval_returns=[score + 5, score + 15]
        )
        (path / "result.json").write_text(json.dumps(outcome | ({"stopped_early": True} if stop_at else {})))
    return path


def write_experiment(name, scores_by_env, **args):
    for env_id, scores in scores_by_env.items():
        for seed, score in enumerate(scores, 1):
            write_run(f"runs/{name}/{env_id}/{seed}", score, env_id=env_id, seed=seed, exp_name=name, **args)
