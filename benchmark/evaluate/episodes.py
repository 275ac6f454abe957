"""Playing episodes with a saved policy, through its script's `evaluate`."""

import contextlib
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.common.cli import ToolError
from benchmark.common.kept_policies import EVAL_RETURN, EVAL_SUCCESS


class Settings(NamedTuple):
    episodes: int
    seed: int | None  # None is the run's
    deterministic: bool
    env_kwargs: dict[str, Any] | None


def play(
    script: Any, policy: Path, settings: Settings, video: Path | None = None, shown_as: Path | None = None
) -> dict[str, Any]:
    """The scores, as a row of a log. Errors call `policy`, a run directory or a kept policy, `shown_as`."""
    options = {name: x for name, x in settings._asdict().items() if (name, x) != ("seed", None)}
    absolute, score_policy, rate = policy.absolute(), getattr(script, "score_policy", None), None

    def noting_success(*inputs: Any, **how: Any) -> Any:  # `evaluate`, which a fork may change, gives only returns
        nonlocal rate
        scores = score_policy(*inputs, **how)  # type: ignore[misc]
        rate = scores.get("eval_success_rate") if isinstance(scores, dict) else scores[1]
        return scores

    script.score_policy = noting_success
    try:
        with contextlib.chdir(Path.cwd()):  # and back there, should the environment move
            returns = [float(x) for x in script.evaluate(absolute, video=video, **options)]
    except SystemExit as error:  # an older script lets it through
        raise ToolError(f"the environment called sys.exit({error.code!r}). Have it end the episode instead.") from error
    except Exception as error:
        if type(error).__module__ != script.__name__ and not hasattr(error, "exit_status"):
            raise  # from the environment, say, where the traceback helps
        raise ToolError(str(error).replace(str(absolute), str(shown_as or policy))) from error
    finally:
        script.score_policy = score_policy
    return {EVAL_RETURN: statistics.mean(returns), "returns": returns} | ({} if rate is None else {EVAL_SUCCESS: rate})


def describe(scores: dict[str, Any], deterministic: bool) -> str:
    returns, kind = scores["returns"], "deterministic" if deterministic else "sampled"
    spread = f" ± {statistics.stdev(returns):.2f} (standard deviation)" if len(returns) > 1 else ""
    episodes = "episode" if len(returns) == 1 else "episodes"
    successes = f", success rate {scores[EVAL_SUCCESS]:.0%}" if EVAL_SUCCESS in scores else ""
    return f"return {scores[EVAL_RETURN]:.2f}{spread} over {len(returns)} {kind} {episodes}{successes}"
