"""Running a plan on this machine, a few runs at a time, under a live table."""

import time
from collections import Counter

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from benchmark.common.locks import in_use
from benchmark.common.machine import Slot
from benchmark.common.processes import Child, stop_all
from benchmark.common.tables import plain_text
from benchmark.run.plan import PlannedRun, Variables
from benchmark.run.status import COLUMNS, RunStatus

# By state, in the order in which runs get a place in a table that cannot show them all.
STYLES = {
    "running": "cyan",
    "waiting": "cyan",
    "failed": "red",
    "stopped": "yellow",
    "queued": "dim",
    "finished": "green",
}
RESERVED_LINES = 4  # of the terminal, for the table's header and caption
IN_USE = "is in use by another run"  # a script's refusal of a locked directory
POLL_SECONDS = 0.5
LOG_SECONDS = 120  # between progress lines, when the output is not a terminal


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


def why_it_failed(run: PlannedRun, child: Child) -> str:
    """For a child that has exited. Empty if it did not fail."""
    if child.process.returncode:
        return child.error()
    return run.fault() if run.finished else "it exited without writing result.json"


def sweep(runs: list[PlannedRun], slots: list[Slot], variables: Variables, signals: list[int]) -> list[RunStatus]:
    """Train every unfinished run, until all have ended or `signals` gets an entry.

    A run that is training already, because an earlier runner was killed, takes up a slot until it ends.
    """
    statuses = [RunStatus(run) for run in runs]
    for status in statuses:
        status.refresh()
        if status.run.finished:
            status.judge_result()
    queue = [status for status in statuses if status.state == "queued"]
    queue.sort(key=lambda status: not in_use(status.run.dir))
    running: dict[int, tuple[RunStatus, Child]] = {}  # by the index of the slot
    waiting: dict[int, RunStatus] = {}  # likewise
    console = Console()

    def announce(status: RunStatus, state: str) -> None:
        status.state = state
        status.refresh()
        if not console.is_terminal:
            print(status, flush=True)

    def start(status: RunStatus, index: int) -> None:
        run, slot = status.run, slots[index]
        if run.finished:
            status.judge_result()
            announce(status, status.state)
        elif in_use(run.dir):
            waiting[index] = status
            status.refresh()
            if status.state != "waiting":
                announce(status, "waiting")
        else:
            try:
                running[index] = status, Child(run.words(slot.threads), run.log, variables(run) | slot.variables)
            except OSError as error:
                status.error = str(error)
            announce(status, "failed" if status.error else "running")

    def fill_free_slots() -> None:
        for index in range(len(slots)):
            if index in waiting:
                start(waiting.pop(index), index)
            elif index not in running and queue:
                start(queue.pop(0), index)

    def check_running(log_progress: bool) -> None:
        for index, (status, child) in list(running.items()):
            status.refresh()
            if child.process.poll() is not None:
                del running[index]
                error = why_it_failed(status.run, child)
                if IN_USE in error and (status.run.finished or in_use(status.run.dir)):  # another start was quicker
                    waiting[index] = status
                else:
                    status.error = error
                    announce(status, "failed" if error else "finished")
            elif log_progress:
                announce(status, "running")

    logged_at = time.monotonic()
    with Live(console=console, auto_refresh=False, transient=not console.is_terminal) as live:
        try:
            while (queue or running or waiting) and not signals:
                fill_free_slots()
                live.update(draw(statuses, console.height), refresh=True)
                time.sleep(POLL_SECONDS)
                log_progress = time.monotonic() - logged_at > LOG_SECONDS
                if log_progress:
                    logged_at = time.monotonic()
                check_running(log_progress)
        finally:
            stop_all(child for _, child in running.values())
        for status, _ in running.values():
            announce(status, "finished" if status.run.finished else "stopped")
        live.update(draw(statuses, console.height), refresh=True)
    return statuses
