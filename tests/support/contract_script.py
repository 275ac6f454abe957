"""The least that keeps the contract, for testing the runner. Its return is gain x seed, and some ids misbehave."""

import argparse
import hashlib
import json
import os
import signal
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--env-id", "--run-dir", "--track", "--compile", "--cuda", "--refuse"):
    parser.add_argument(flag, nargs="?", const="True")
for flag, default in (("--seed", 1), ("--num-threads", 0), ("--total-timesteps", 10), ("--gain", 1.0)):
    parser.add_argument(flag, type=type(default), default=default)
parser.add_argument("--exp-name", default=Path(__file__).stem)
args = parser.parse_args()

if args.env_id == args.refuse:
    parser.error("meant for another script")
if args.env_id == "Early":
    raise RuntimeError("no licence")
if args.env_id == "Deaf":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

run = Path(args.run_dir)
run.mkdir(parents=True, exist_ok=True)
if args.env_id == "Held":  # it has the directory until there is a file `go`
    import fcntl

    fcntl.flock(lock := (run / ".lock").open("w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
config = {"format": 2, "args": vars(args), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
if Path("env.py").exists():  # it stands for the environment's module
    config["env_source_sha256"] = hashlib.sha256(Path("env.py").read_bytes()).hexdigest()
if args.env_id.startswith("Long"):  # as a script that chooses its discount by the task
    config |= {"args": vars(args) | {"gamma": 1 - 1 / int(args.env_id[4:])}, "derived": ["gamma"]}
(run / "config.json").write_text(json.dumps(config))
(run / "script.py").write_text(Path(__file__).read_text())
time.sleep(60 if args.env_id == "Deaf" else 0)
while args.env_id == "Held" and not Path("go").exists():
    time.sleep(0.05)
score = 1 / 0 if args.env_id == "Crash" else args.gain * args.seed
row = {"global_step": 10, "wall_time": 1}
(run / "metrics.jsonl").write_text(json.dumps(row | {"charts/episodic_return": score}) + "\n")
if args.env_id != "Silent":
    (run / "result.json").write_text(json.dumps(row | {"train_return": score, "eval_returns": [score]}))
print("trained")
