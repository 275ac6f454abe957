"""Keeps the contract, and starts in no time. Its return is scale x (1 - (x - 0.3) ** 2), plus a bonus for mode b."""

import argparse
import fcntl
import json
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
defaults = dict(env_id="", run_dir="", track="", compile="", exp_name="tunable", mode="a", x=0.9, delay=0.0)
for name, default in (defaults | dict(seed=1, num_threads=0, eval_episodes=1, total_timesteps=100, width=4)).items():
    parser.add_argument("--" + name.replace("_", "-"), type=type(default), default=default)
args = parser.parse_args()

run = Path(args.run_dir)
run.mkdir(parents=True, exist_ok=True)
try:
    fcntl.flock(lock := (run / ".lock").open("w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    parser.error(f"{run} is in use by another run")
env_source = Path("env.txt").read_text() if Path("env.txt").exists() else None
(run / "config.json").write_text(json.dumps({"format": 2, "args": vars(args), "env_source_sha256": env_source}))
(run / "script.py").write_text(Path(__file__).read_text())
if args.mode == "diverge":
    sys.exit("error: non-finite loss")
score = float(args.env_id) * (1 - (args.x - 0.3) ** 2 + (args.mode == "b"))
with (run / "metrics.jsonl").open("w") as log:
    for step in range(10, 101, 10):
        row = {"global_step": step, "wall_time": 1}
        print(json.dumps(row | {"charts/episodic_return": score * step / 100}), file=log, flush=True)
        time.sleep(args.delay)
(run / "result.json").write_text(json.dumps(row | {"train_return": score, "eval_returns": []}))
