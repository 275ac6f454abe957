"""How far a planned run has come, as the launchers show it."""

from dataclasses import dataclass

from benchmark.common.run_directories import latest_progress
from benchmark.common.tables import Entry, Number, plain_text
from benchmark.run.plan import PlannedRun

COLUMNS = ("environment", "seed", "state", "progress", "latest return")


@dataclass
class RunStatus:
    run: PlannedRun
    state: str = "queued"
    error: str = ""
    step: int = 0
    latest_return: Number | None = None

    def judge_result(self) -> None:
        """For a run that has a result.json."""
        self.error = self.run.fault()
        self.state = "failed" if self.error else "finished"

    def refresh(self) -> None:
        latest = latest_progress(self.run.dir)
        self.step = latest.step
        if latest.episode_return is not None:
            self.latest_return = Number(latest.episode_return, ",.1f")

    @property
    def progress(self) -> Number | None:
        budget = self.run.args.get("total_timesteps")
        return Number(min(1, self.step / budget), ".0%") if budget else None

    def row(self) -> list[Entry]:
        """An entry for each of COLUMNS."""
        return [self.run.env_id, self.run.seed, self.state, self.progress, self.latest_return]

    def __str__(self) -> str:
        text = f"{plain_text(self.run.name)}: {self.state}"
        if self.progress:
            text += f", {self.progress}"
        if self.latest_return:
            text += f", return {self.latest_return}"
        return text
