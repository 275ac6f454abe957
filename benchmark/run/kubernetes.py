"""Writing a plan as a Kubernetes Indexed Job, with a ConfigMap that carries the frozen scripts and the commands."""

import base64
import json
import re
import shlex
from pathlib import PurePosixPath
from typing import Any

from benchmark.common.cli import ToolError
from benchmark.common.run_directories import digest
from benchmark.run.flags import Flags
from benchmark.run.plan import PlannedRun

PLAN_DIR = PurePosixPath("/plan")
RUNS_DIR = PurePosixPath("/runs")
MAX_CONFIG_BYTES = 2**20
OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
HEX_KEY = re.compile(r"[0-9a-f]{40}")  # a W&B key is this, or else has an underscore, which no object's name has

# A pod's program. Commands travel as data, since Kubernetes would expand $(NAME) in a container's arguments.
# It then becomes the script, which so gets SIGTERM itself and saves.
# The Job's name depends on this text: after an edit, the same command would start a second Job on the same runs.
START = """\
import json, os, pathlib, sys

plan = pathlib.Path(__file__).parent
cell = json.loads((plan / "cells.json").read_bytes())[int(os.environ["JOB_COMPLETION_INDEX"])]
launcher = [sys.executable if word == "python" else word for word in cell["launcher"]]
words = [*launcher, str(plan / cell["script"]), *cell["flags"], "--run-dir=" + os.path.join(sys.argv[1], cell["dir"])]
os.execvpe(words[0], words, os.environ | cell["variables"])
"""


def check_flags(args: Flags) -> None:
    if not args.image or not args.volume_claim:
        raise ToolError(
            "--launcher kubernetes needs --image and --volume-claim. docs/guides/clusters.md shows how to get both."
        )
    for flag, name in (("--volume-claim", args.volume_claim), ("--wandb-secret", args.wandb_secret)):
        if name and (not OBJECT_NAME.fullmatch(name) or HEX_KEY.search(name)):
            # The message must not repeat what may be a key.
            raise ToolError(f"{flag} takes an object's name, of lower-case letters, digits, - and ., and never a key.")


def describe_run(run: PlannedRun, cpus: int) -> dict[str, Any]:
    """An entry of cells.json, for START to read."""
    command = run.command
    if any(word.startswith("WANDB_API_KEY=") for word in command.launcher):
        raise ToolError("--command holds the W&B key, which would be written out. Remove it, and use --wandb-secret.")
    return {
        "launcher": command.portable_launcher,
        "script": f"scripts/{command.script.name}",
        "flags": [f"--num-threads={cpus}", *command.flags, f"--env-id={run.env_id}", f"--seed={run.seed}"],
        "dir": run.dir.relative_to(run.experiment_dir.parent).as_posix(),
        "variables": run.variables | {"OMP_NUM_THREADS": str(cpus), "PYTHONUNBUFFERED": "1"},
    }


def make_container(args: Flags) -> dict[str, Any]:
    amounts = {"cpu": str(args.cpus), "memory": f"{args.memory}Mi"}
    if args.gpus:
        amounts["nvidia.com/gpu"] = str(args.gpus)
    secret = {"secretKeyRef": {"name": args.wandb_secret, "key": "WANDB_API_KEY"}}
    return {
        "name": "train",
        "image": args.image,
        "command": ["python", str(PLAN_DIR / "start.py"), str(RUNS_DIR)],
        "env": [{"name": "WANDB_API_KEY", "valueFrom": secret}] if args.wandb_secret else [],
        "resources": {"requests": amounts, "limits": amounts},
        "volumeMounts": [
            {"name": "plan", "mountPath": str(PLAN_DIR), "readOnly": True},
            {"name": "runs", "mountPath": str(RUNS_DIR)},
        ],
    }


def make_job_spec(count: int, args: Flags) -> dict[str, Any]:
    """All of it but the pods' template."""
    evicted = {"type": "DisruptionTarget", "status": "True"}
    return {
        "completionMode": "Indexed",
        "completions": count,
        "parallelism": min(args.workers or count, count),
        "backoffLimitPerIndex": args.retries,
        "podReplacementPolicy": "Failed",  # not while the old pod still saves and holds the directory
        "podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [evicted]}]},
    }


def make_manifest(runs: list[PlannedRun], args: Flags) -> tuple[str, dict[str, Any]]:
    """The Job's name, and the manifest."""
    plan = [describe_run(run, args.cpus) for run in runs]
    data = {"start.py": START, "cells.json": json.dumps(plan)}
    scripts = {run.command.script.name: run.command.source for run in runs}
    size = sum(map(len, data.values())) + sum(map(len, scripts.values()))
    if size > MAX_CONFIG_BYTES:
        raise ToolError(f"the plan takes {size:,} bytes, and a ConfigMap holds 1 MiB. Launch fewer runs at a time.")
    binary_data = {}
    files = [{"key": key, "path": key} for key in data]
    for number, (file_name, source) in enumerate(scripts.items()):
        key = f"script-{number}"  # a key cannot hold every character that a file's name can
        binary_data[key] = base64.b64encode(source).decode()
        files.append({"key": key, "path": f"scripts/{file_name}"})

    container = make_container(args)
    spec = make_job_spec(len(runs), args)
    # A Job cannot be changed, so another plan gets another name.
    name = "briskrl-" + digest(data, binary_data, container, spec, args.volume_claim)
    volumes = [
        {"name": "plan", "configMap": {"name": name, "items": files}},
        {"name": "runs", "persistentVolumeClaim": {"claimName": args.volume_claim}},
    ]
    pod = {"restartPolicy": "Never", "automountServiceAccountToken": False, "containers": [container]}
    spec["template"] = {"spec": pod | {"volumes": volumes}}
    metadata = {"name": name, "labels": {"app.kubernetes.io/part-of": "briskrl"}}
    items = [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data, "binaryData": binary_data},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec},
    ]
    return name, {"apiVersion": "v1", "kind": "List", "items": items}


def launch(runs: list[PlannedRun], args: Flags) -> None:
    """Every run gets an index: only the volume knows which are finished, and those exit at once."""
    name, manifest = make_manifest(runs, args)
    path = args.out_dir / f"{name}.json"
    for index, run in enumerate(runs):
        print(f"index {index}: {run.name}")
    if not args.dry_run:
        args.out_dir.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(manifest, indent=2) + "\n")
        print(f"Nothing is running yet. To start: kubectl apply --server-side -f {shlex.quote(str(path))}")
