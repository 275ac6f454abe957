"""--curriculum: a method of each training environment is shown how the run is going."""

import contextlib
import json
from typing import Any


def last_row(run: Any) -> dict[str, Any]:
    """Of the log, at the start of a run. Like the rows that listeners get, it has no nulls."""
    lines = (run.path / "metrics.jsonl").read_bytes().splitlines() if run.global_step else []
    row = json.loads(lines[-1]) if lines else {"global_step": run.global_step}
    return {name: value for name, value in row.items() if value is not None}


def teach(envs: Any, method: str, lesson: dict[str, Any]) -> None:
    if hasattr(envs, "pool"):  # a script may open several groups of environments, and close some
        envs.pool.call(method, dict(lesson))


def attach(run: Any, script: Any) -> None:
    method, budget = run.args.curriculum, run.total_steps
    if script.envpool_task(run.args):
        raise script.UsageError(f"--curriculum calls a Python method, and envpool's {run.args.env_id} has none.")
    with contextlib.closing(script.make_pool(run.args, [0])) as pool:
        if not pool.has(method):
            advice = f"Give it one: def {method}(self, row)"
            raise script.UsageError(f"--curriculum: {run.args.env_id} has no method {method!r}. {advice}")

    pupils: list[Any] = []

    def show(row: dict[str, Any], groups: list[Any] = pupils) -> None:
        run.lesson = row | {"progress": min(run.global_step / budget, 1.0)}  # which a script sends to its other ranks
        for envs in groups:
            teach(envs, method, run.lesson)

    def enrol(envs: Any) -> None:
        show(run.lesson if pupils else last_row(run), [envs])
        pupils.append(envs)

    def show_again(_row: dict[str, Any]) -> None:
        if run.global_step < min(run.next_row, run.total_steps):  # a tiny batch gets no row of its own
            show(run.lesson)

    run.listeners["envs"].append(enrol)
    run.listeners["row"].append(show)
    run.listeners["batch"].append(show_again)
    run.listeners["result"].append(lambda _: pupils.clear())  # the final scores come as a row too
