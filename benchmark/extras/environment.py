"""What a run records of its environment, and the flags that depend on its kind."""

import warnings
from typing import Any

from benchmark import adapters


def attach(run: Any, script: Any) -> None:
    args = run.args
    if script.envpool_task(args):
        if args.subprocess_envs:
            warnings.warn("--subprocess-envs has no effect on envpool, which steps in threads.", stacklevel=1)
        return
    run.listeners["envs"].append(adapters.skip_waits)
    source = run.config["env_source_sha256"] = adapters.source_hash(args.env_id, args.env_kwargs)

    def compare_with_stored() -> None:
        if run.config.get("env_source_sha256") != source:
            advice = "If the task changed, pass another --run-dir."
            warnings.warn(f"The environment was edited after {run.dir} began. {advice}", stacklevel=1)

    run.listeners["start"].append(compare_with_stored)
