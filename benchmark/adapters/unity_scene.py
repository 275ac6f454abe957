"""A Unity scene in a child process. mlagents-envs needs an older protobuf than wandb, so it has its own Python."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
from typing import Any

import numpy as np

from benchmark.adapters import unity_worker
from benchmark.adapters.errors import RunError, UsageError

CLOSING_SECONDS = 8  # that the child has to close Unity, before it is killed
INSTALL = "Make one: python3.11 -m venv unity && unity/bin/pip install mlagents-envs==0.28.0 protobuf==3.20.3"


class Scene:
    """`behaviors` has each behavior's sensors and actions. `ask` returns what `unity_worker.report` does."""

    def __init__(self, python: str, settings: dict[str, Any]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        try:
            with theirs:
                words = [os.path.expanduser(python), unity_worker.__file__, str(theirs.fileno())]
                # In a session of its own, so that Ctrl-C reaches only the script, which then saves and closes it.
                self.process = subprocess.Popen(words, pass_fds=[theirs.fileno()], start_new_session=True)
        except OSError as error:
            self.connection.close()
            raise UsageError(f"cannot start the Python {python!r} ({error.strerror}). {INSTALL}") from error
        try:
            answer = self.exchange(settings)
            if isinstance(answer, str):
                lacks_package = any(word in answer for word in ("mlagents_envs'", "exit status", "Descriptors"))
                advice = f"{python} must have mlagents-envs. {INSTALL}" if lacks_package else "Check --env-kwargs."
                raise UsageError(f"the Unity scene cannot start ({answer}). {advice}")
            self.behaviors: dict[str, Any] = answer
        except BaseException:
            self.close()
            raise

    def exchange(self, message: Any) -> Any:
        """The child's answer, or as text the reason why there is none."""
        try:
            unity_worker.send(self.connection, message)
            return unity_worker.receive(self.connection)
        except (EOFError, ConnectionError):
            self.close()
            code = self.process.returncode
            return f"its process ended with {signal.Signals(-code).name if code < 0 else f'exit status {code}'}"

    def ask(self, command: str, behavior: str, actions: dict[str, np.ndarray]) -> dict[str, Any]:
        answer = self.exchange((command, behavior, actions))
        if isinstance(answer, str):
            raise RunError(f"the Unity scene has stopped ({answer}). See its log for the cause, and resume the run.")
        return answer

    def close(self) -> None:
        if self.connection.closed:
            return
        self.connection.close()  # a child that waits for a command now closes the scene
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(CLOSING_SECONDS / 2)
        self.process.terminate()  # and so does one that waits for Unity
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(CLOSING_SECONDS / 2)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
