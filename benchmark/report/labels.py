"""The names of experiments in a report, and their order: made up from their flags, or given by the user."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmark.common.cli import ToolError
from benchmark.common.run_directories import Experiment, FinishedRun, initial_weights

MAX_MARKS = 3  # differences that a label spells out; with more, it gives a digest


def default_labels(runs: Iterable[FinishedRun]) -> dict[Experiment, str]:
    """An experiment's name, and what tells it from others of that name."""
    by_name: dict[str, dict[Experiment, FinishedRun]] = defaultdict(dict)  # one run of each experiment
    for run in runs:
        by_name[run.name][run.experiment] = run
    labels = {}
    for name, experiments in by_name.items():
        group = list(experiments.values())
        flags = sorted({flag for run in group for flag in run.settings})
        differing = [flag for flag in flags if len({repr(run.settings.get(flag)) for run in group}) > 1]
        sources_differ = len({run.source for run in group}) > 1
        weights_differ = len({initial_weights(run.config) for run in group} - {None}) > 1
        for experiment, run in experiments.items():
            marks = [f"{flag}={run.settings[flag]}" for flag in differing if flag in run.settings]
            marks += [f"source {run.source}"] * sources_differ
            marks += [f"weights {initial_weights(run.config)}"] * weights_differ
            if len(marks) > MAX_MARKS:
                marks = [experiment.digest]
            labels[experiment] = f"{name} ({', '.join(marks)})" if marks else name
    return labels


def label_experiments(
    runs: list[FinishedRun], given: Sequence[tuple[str, str]], order: Sequence[str]
) -> dict[Experiment, str]:
    """Each experiment's label: first those in `order`, then those `given` a label, then the rest alphabetically."""
    defaults = default_labels(runs)

    def find(name: str, labels: dict[Experiment, str]) -> list[Experiment]:
        """By a label, a name or a folder."""
        found = [key for key in labels if name == labels[key]] or [key for key in labels if name == defaults[key]]
        found = found or [run.experiment for run in runs if run.dir.resolve().is_relative_to(Path(name).resolve())]
        if not found:
            choices = "".join(f"\n  {label}" for label in sorted(defaults.values()))
            raise ToolError(f"{name!r} is neither an experiment nor the folder of one. The experiments are:{choices}")
        return found

    renamed = {experiment: text for name, text in given for experiment in find(name, defaults)}
    labels = defaults | renamed
    owners: dict[tuple[str, str], Experiment] = {}
    for run in runs:  # experiments on different tasks may share a label, and then count as one
        label = labels[run.experiment]
        if owners.setdefault((run.task, label), run.experiment) != run.experiment:
            raise ToolError(f"two experiments would be called {label!r} on {run.task}. Give each a --label of its own.")
    first = [experiment for name in order for experiment in find(name, labels)]
    ranked = [*first, *renamed, *sorted(labels, key=labels.__getitem__)]
    return {experiment: labels[experiment] for experiment in ranked}
