"""The names of experiments in a report, and their order: made up from their flags, or given by the user."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmark.common.cli import ToolError
from benchmark.common.run_directories import Experiment, FinishedRun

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
        marks = {
            key: [f"{x}={run.settings[x]}" for x in differing if x in run.settings] for key, run in experiments.items()
        }
        for experiment, run in experiments.items():
            own = marks[experiment] + [f"source {run.source}"] * (len({run.source for run in group}) > 1)
            alike = [
                key
                for key, other in experiments.items()
                if (marks[key], other.source) == (marks[experiment], run.source)
            ]
            if len(own) > MAX_MARKS or len(alike) > 1:  # as when only the weights of --init-from differ
                own = [experiment.digest]
            labels[experiment] = f"{name} ({', '.join(own)})" if own else name
    return labels


def label_experiments(
    runs: list[FinishedRun], given: Sequence[tuple[str, str]], order: Sequence[str]
) -> dict[Experiment, str]:
    """Each experiment's label: first those in `order`, then those `given` a label, then the rest alphabetically."""
    defaults = default_labels(runs)

    def find(name: str, *namings: dict[Experiment, str]) -> Experiment:
        """By its label, or by a folder that holds runs of no other experiment."""
        for naming in namings:
            if found := [experiment for experiment, label in naming.items() if label == name]:
                return found[0]
        inside = {run.experiment for run in runs if name and run.dir.resolve().is_relative_to(Path(name).resolve())}
        if len(inside) != 1:
            choices = "".join(f"\n  {label}" for label in sorted(defaults.values()))
            raise ToolError(f"{name!r} is neither an experiment nor the folder of one. The experiments are:{choices}")
        return inside.pop()

    renamed = {find(name, defaults): text for name, text in given}
    labels = defaults | renamed
    if repeated := [text for text in renamed.values() if list(labels.values()).count(text) > 1]:
        raise ToolError(f"two experiments would be called {repeated[0]!r}. Give each a --label of its own.")
    ranked = [*(find(name, labels, defaults) for name in order), *renamed, *sorted(labels, key=labels.__getitem__)]
    return {experiment: labels[experiment] for experiment in ranked}
