"""Running a script's command line in a fork of a process that has imported torch, which saves seconds on each run."""

import contextlib
import multiprocessing.connection
import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from benchmark.common.processes import Child, python_path

PRELOADED = ["numpy.random", "torch", "torch._dynamo", "gymnasium", "envpool", "tyro", "pydantic", "joblib", "optree"]
REAPING = threading.Lock()  # starting a process polls all others, and an exit status can be read only once


def run_as_main(words: list[str], log: Path, folders: list[Path]) -> None:
    import numpy as np
    import torch

    os.setsid()
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)  # stdout
    os.dup2(output, 2)  # stderr
    np.random.seed()  # or every fork would draw the same numbers, and hide a script that forgets to seed them
    torch.seed()
    torch.set_num_threads(1)
    sys.argv = words
    sys.path[:0] = [str(folder) for folder in folders]
    runpy.run_path(words[0], run_name="__main__")


class ForkedProcess:
    """As much of subprocess.Popen as Child uses."""

    def __init__(self, words: list[str], log: Path, folders: list[Path]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.fork = context.Process(target=run_as_main, args=(words, log, folders))
        self.returncode: int | None = None
        with REAPING:
            self.fork.start()
        self.pid = self.fork.pid

    def wait(self, timeout: float | None = None) -> int | None:
        if not multiprocessing.connection.wait([self.fork.sentinel], timeout):
            raise subprocess.TimeoutExpired("fork", timeout or 0)
        with REAPING:
            self.returncode = self.fork.exitcode
        return self.returncode


class ForkedChild(Child):
    """A Child that starts as a fork, and is otherwise the same."""

    def __init__(self, words: list[str], log: Path, folders: list[Path]) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        self.log, self.log_start = log, log.stat().st_size
        self.process: Any = ForkedProcess(words, log, folders)

    def stop(self, force: bool = False) -> None:
        super().stop(force)
        if force and self.process.returncode is None:  # it may be too young to have its own group
            with contextlib.suppress(OSError):
                self.process.fork.kill()


def start_script(words: list[str], log: Path, folders: list[Path]) -> Child:
    """`python *words` on one thread, with `folders` importable. Only on Linux is it safe to fork after the imports."""
    if sys.platform == "linux":
        return ForkedChild(words, log, folders)
    return Child([sys.executable, *words], log, python_path(*folders) | {"OMP_NUM_THREADS": "1"})
