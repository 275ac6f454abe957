"""Stand-ins for a script on a GPU and, when called with --query-gpu, for nvidia-smi.

The GPU has 10,000 MB. A run on the environment N takes N MB some time after its start, as a file in the folder `gpu`.
"""

import fcntl
import json
import os
import sys
import time
from pathlib import Path

flags = dict(word.removeprefix("--").split("=") for word in sys.argv[1:])
Path("gpu").mkdir(exist_ok=True)
fcntl.flock(lock := open("gpu.lock", "w"), fcntl.LOCK_EX)  # noqa: SIM115


def free():
    return 10_000 - sum(int(path.read_text()) for path in Path("gpu").iterdir())


if "query-gpu" in flags:
    print("GPU-1" if flags["query-gpu"] == "uuid" else os.environ.get("FREE", free()))
    sys.exit()

fcntl.flock(lock, fcntl.LOCK_UN)
run, needed = Path(flags["run-dir"]), int(flags["env-id"])
args = dict(env_id=flags["env-id"], seed=int(flags.get("seed", 1)), total_timesteps=10)
(run / "script.py").touch()
(run / "config.json").write_text(json.dumps(dict(format=2, args=args, device=flags.get("device", "cuda"))))
if "seed" not in flags:  # the runner's trial start
    sys.exit()
time.sleep(0.1)
fcntl.flock(lock, fcntl.LOCK_EX)
if needed > free():
    sys.exit("torch.OutOfMemoryError: CUDA out of memory")
(mine := Path("gpu", str(os.getpid()))).write_text(str(needed))
print("runs on the GPU:", len(list(Path("gpu").iterdir())))
fcntl.flock(lock, fcntl.LOCK_UN)
row = dict(global_step=10, wall_time=1)
(run / "metrics.jsonl").write_text(json.dumps(row) + "\n")
deadline = time.monotonic() + 20
while not Path("go").exists() and time.monotonic() < deadline:
    time.sleep(0.02)
fcntl.flock(lock, fcntl.LOCK_EX)
mine.unlink()
(run / "result.json").write_text(json.dumps(row | dict(train_return=1, eval_returns=[])))
