"""What the adapters share: errors that a script reports as its own, finding the user's function, and batching."""

import pkgutil
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import concatenate, create_empty_array


def script_error(kind: str, message: str) -> Exception:
    """Each script defines its own errors, and shows only those without a traceback. So take the caller's class."""
    classes = (frame.f_globals.get(kind) for frame, _ in traceback.walk_stack(None))
    return next(filter(None, classes), RuntimeError)(message)


def refusal(message: str) -> Exception:
    """Bad input. The script exits with status 2."""
    return script_error("UsageError", message)


def breakdown(message: str) -> Exception:
    """The simulator is gone. The script saves, and exits with status 1."""
    return script_error("EnvStoppedError", message)


def find_maker(make: Any, example: str, extra: str) -> Callable[..., Any]:
    if not isinstance(make, str) or ":" not in make:
        raise refusal(
            f'--env-kwargs must name a function as module:name, such as {{"make": "{example}"}}, not {make!r}.'
        )
    try:
        function = pkgutil.resolve_name(make)
    except ImportError as error:
        advice = f"Install that package and the extra, pip install -e '.[{extra}]', or run from your module's folder."
        raise refusal(f"cannot import {make}: {error}. {advice}") from error
    except (AttributeError, ValueError) as error:
        raise refusal(f'cannot find {make}: {error}. Correct "make" in --env-kwargs.') from error
    if not callable(function):
        raise refusal(f'{make} is not a function. "make" in --env-kwargs must be one, such as {example}.')
    return function


def stack(space: gym.Space[Any], rows: Sequence[Any]) -> Any:
    empty: Any = create_empty_array(space, len(rows))
    return concatenate(space, rows, empty)
