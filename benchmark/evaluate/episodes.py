"""Playing episodes with a saved policy, through its script's `evaluate`."""

import contextlib
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.common.cli import ToolError


class Settings(NamedTuple):
    episodes: int
    seed: int | None  # None is the run's
    deterministic: bool
    env_kwargs: dict[str, Any] | None


def play(
    script: Any, policy: Path, settings: Settings, video: Path | None = None, shown_as: Path | None = None
) -> list[float]:
    """The returns. `policy` is a run directory or a kept policy, and errors call it `shown_as`, if that is given."""
    options = settings._asdict()
    if settings.seed is None:
        del options["seed"]
    absolute = policy.absolute()
    try:
        with contextlib.chdir(Path.cwd()):  # and back there, should the environment move
            returns = script.evaluate(absolute, video=video, **options)
    except SystemExit as error:  # an older script lets it through
        raise ToolError(f"the environment called sys.exit({error.code!r}). Have it end the episode instead.") from error
    except Exception as error:
        if type(error).__module__ != script.__name__:
            raise  # from the environment, say, where the traceback helps
        raise ToolError(str(error).replace(str(absolute), str(shown_as or policy))) from error
    return [float(x) for x in returns]


def describe(returns: list[float], deterministic: bool) -> str:
    spread = f" ± {statistics.stdev(returns):.2f} (standard deviation)" if len(returns) > 1 else ""
    kind = "deterministic" if deterministic else "sampled"
    episodes = "episode" if len(returns) == 1 else "episodes"
    return f"return {statistics.mean(returns):.2f}{spread} over {len(returns)} {kind} {episodes}"
