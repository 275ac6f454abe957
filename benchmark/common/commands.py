"""The command that starts a script, as a user gives it to --command."""

import importlib.util
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmark.common.cli import ToolError
from benchmark.common.files import write_whole
from benchmark.common.processes import python_path
from benchmark.common.scripts import PPO_SCRIPTS, read_source

# The script's flags that the runner sets itself, and what to give the runner instead.
SET_PER_RUN = {"--env-id": "--env-ids", "--seed": "--start-seed and --num-seeds", "--run-dir": "--out-dir"}


@dataclass
class Command:
    launcher: list[str]  # what comes before the script: python, or uv run
    script: Path
    source: bytes  # read once, so that later edits cannot reach any run
    flags: list[str]

    def mentions(self, flag: str) -> bool:
        names = {word.partition("=")[0].replace("_", "-") for word in self.flags}
        return flag in names or flag.replace("--", "--no-") in names

    def freeze(self, folder: Path) -> Path:
        """Write the source under the script's own name, which the default --exp-name comes from."""
        write_whole(folder / self.script.name, self.source)
        return folder / self.script.name

    @property
    def variables(self) -> dict[str, str]:
        """A frozen copy must still find the modules that lie beside the original."""
        return python_path(self.script.parent)

    @property
    def portable_launcher(self) -> list[str]:
        """The launcher without the path of this machine's Python."""
        return ["python" if word == sys.executable else word for word in self.launcher]


def parse_command(text: str, extra_flags: list[str]) -> Command:
    try:
        words = shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text)
    except ValueError as error:
        raise ToolError(f"--command cannot be split into words ({error}). Check its quotes.") from error
    script_at = next((i for i, word in enumerate(words) if word.endswith(".py") or word == "-m"), None)
    if script_at is None or words[script_at:] == ["-m"]:
        raise ToolError('--command names no script. Write it as "python my_fork.py --some-flag".')
    launcher = words[:script_at] or ["python"]
    script, *flags = words[script_at:]
    if script == "-m":
        module, *flags = flags
        script = find_module(module)
    if launcher[0] in ("python", "python3"):
        launcher[0] = sys.executable
    if not shutil.which(launcher[0]):
        raise ToolError(f"there is no program {launcher[0]!r}. --command is not run by a shell; start it with python.")
    return make_command(launcher, Path(script), flags + extra_flags)


def find_module(name: str) -> str:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is None or spec.origin is None:
        raise ToolError(f"there is no module {name!r}. Give --command the script's path instead.")
    return spec.origin


def make_command(launcher: list[str], script: Path, flags: list[str]) -> Command:
    command = Command(launcher, script.absolute(), read_source(script, "Check the path in --command."), flags)
    for flag, instead in SET_PER_RUN.items():
        if command.mentions(flag):
            raise ToolError(f"the runner sets {flag} for each run. Remove it, and give the runner {instead}.")
    return command


def candidate_commands(text: str | None, extra_flags: list[str]) -> list[Command]:
    """The commands to try on each environment, in order: the user's, or else the PPO scripts."""
    if text:
        return [parse_command(text, extra_flags)]
    return [make_command([sys.executable], script, extra_flags) for script in PPO_SCRIPTS]
