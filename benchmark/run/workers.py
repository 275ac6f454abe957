"""Training runs on this machine, with a thread to tend each share of it."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from benchmark.common.locks import in_use
from benchmark.common.machine import Slot, count_cores, divide, list_gpus
from benchmark.common.processes import Child, stop_all
from benchmark.run.gpus import Gpu
from benchmark.run.plan import PlannedRun

IN_USE = "is in use by another run"  # a script's refusal of a locked directory
POLL_SECONDS = 0.2
Watcher = Callable[[str], None]  # often hears "waiting" or "running". To raise stops the run.


class StoppedError(Exception):
    """A signal came, or another worker raised."""


class Workers:
    def __init__(self, count: int, signals: list[int]) -> None:
        self.gpus = {name: Gpu(name) for name in list_gpus()}
        self.slots = divide(count_cores(), list(self.gpus), count)
        self.signals = signals
        self.aborted = False

    def each(
        self, job: Callable[[Any, Slot], None], items: Sequence[Any], show: Callable[[], None] = lambda: None
    ) -> None:
        """Call `job` for each item as a slot comes free, and meanwhile `show` in this thread. A signal stops it."""
        queue = iter(items)

        def work(slot: Slot) -> None:
            with contextlib.suppress(StoppedError):
                for item in queue:
                    self.pause(0)
                    job(item, slot)

        with ThreadPoolExecutor(len(self.slots)) as pool:
            pending = {pool.submit(work, slot) for slot in self.slots}
            try:
                while pending:
                    done, pending = wait(pending, 2 * POLL_SECONDS, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    show()
            except BaseException:
                self.aborted = True
                raise

    def pause(self, seconds: float = POLL_SECONDS) -> None:
        time.sleep(seconds)
        if self.signals or self.aborted:
            raise StoppedError

    def train(self, run: PlannedRun, slot: Slot, watch: Watcher, *defaults: str) -> str:
        """See a run to its end, and return why it failed, if it did. It may be training already, in another's hands."""
        gpu = self.gpus[slot.gpus[0]] if slot.gpus and run.config.get("device") == "cuda" else None
        while not run.finished:
            if in_use(run.dir):
                watch("waiting")
            elif gpu is None or gpu.admit(run):
                error = ""
                try:
                    error = self.attempt(run, slot, watch, defaults, gpu)
                finally:
                    crowded_out = gpu and gpu.release(run, error)
                if not (crowded_out or (IN_USE in error and (run.finished or in_use(run.dir)))):
                    return error
            self.pause()
        return run.fault()

    def attempt(self, run: PlannedRun, slot: Slot, watch: Watcher, defaults: Sequence[str], gpu: Gpu | None) -> str:
        try:
            child = Child(run.words(slot.threads, *defaults), run.log, run.variables | slot.variables)
        except OSError as error:
            return str(error)
        try:
            while child.process.poll() is None:
                watch("running")
                if gpu:
                    gpu.observe(run)
                self.pause()
        finally:
            stop_all([child])
        if child.process.returncode:
            return child.error()
        return run.fault() if run.finished else "it exited without writing result.json"
