"""How far the runs of a sweep have come, and a sweep on this machine under a live table."""

import time
from collections import Counter
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from benchmark.common.locks import in_use
from benchmark.common.machine import Slot
from benchmark.common.run_directories import latest_progress
from benchmark.common.tables import Entry, Number, plain_text
from benchmark.run.plan import PlannedRun
from benchmark.run.workers import Workers

COLUMNS = ("environment", "seed", "state", "progress", "latest return")
# By state, in the order in which runs get a place in a table that cannot show them all.
STYLES = dict(running="cyan", waiting="cyan", failed="red", stopped="yellow", queued="dim", finished="green")
RESERVED_LINES = 4  # of the terminal, for the table's header and caption
LOG_SECONDS = 120  # between a run's progress lines, when the output is not a terminal


@dataclass
class RunStatus:
    run: PlannedRun
    state: str = "queued"
    error: str = ""
    progress: Number | None = None
    latest_return: Number | None = None
    logged_at: float = 0

    def __post_init__(self) -> None:
        """A result overrules the state that was given."""
        if self.run.finished:
            self.error = self.run.fault()
            self.state = "failed" if self.error else "finished"
        self.refresh()

    def refresh(self) -> None:
        latest = latest_progress(self.run.dir)
        if budget := self.run.args.get("total_timesteps"):
            self.progress = Number(min(1, latest.step / budget), ".0%")
        if latest.episode_return is not None:
            self.latest_return = Number(latest.episode_return, ",.1f")

    def row(self) -> list[Entry]:
        """An entry for each of COLUMNS."""
        return [self.run.env_id, self.run.seed, self.state, self.progress, self.latest_return]

    def __str__(self) -> str:
        parts = [self.state, self.progress, self.latest_return and f"return {self.latest_return}"]
        return f"{plain_text(self.run.name)}: {', '.join(str(part) for part in parts if part)}"


def draw(statuses: list[RunStatus], height: int) -> Table:
    counts = Counter(status.state for status in statuses)
    table = Table(*COLUMNS, box=None, caption_justify="left")
    table.caption = ", ".join(f"{counts[state]} {state}" for state in STYLES if counts[state])
    room = max(1, height - RESERVED_LINES)
    if len(statuses) > room:
        statuses = sorted(statuses, key=lambda status: list(STYLES).index(status.state))[:room]
    for status in statuses:
        table.add_row(*(Text(plain_text(entry)) for entry in status.row()), style=STYLES[status.state])
    return table


def sweep(runs: list[PlannedRun], workers: Workers) -> list[RunStatus]:
    """Train every unfinished run. Those that a killed runner left training come first, and each takes up a slot."""
    statuses = [RunStatus(run) for run in runs]
    queue = sorted((each for each in statuses if each.state == "queued"), key=lambda each: not in_use(each.run.dir))
    console = Console()

    def announce(status: RunStatus, state: str) -> None:
        is_news = state != status.state or time.monotonic() - status.logged_at > LOG_SECONDS
        status.state = state
        status.refresh()
        if is_news and not console.is_terminal:
            status.logged_at = time.monotonic()
            print(f"{status}\n", end="", flush=True)  # in one write, since other threads print too

    def tend(status: RunStatus, slot: Slot) -> None:
        status.error = workers.train(status.run, slot, lambda state: announce(status, state))
        announce(status, "failed" if status.error else "finished")

    with Live(console=console, auto_refresh=False, transient=not console.is_terminal) as live:
        workers.each(tend, queue, show=lambda: live.update(draw(statuses, console.height), refresh=True))
        for status in statuses:
            if status.state == "running":
                announce(status, "finished" if status.run.finished else "stopped")
        live.update(draw(statuses, console.height), refresh=True)
    return statuses
