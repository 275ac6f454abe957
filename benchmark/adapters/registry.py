"""From what the user typed to a registered environment, a function, and the source files behind them."""

import contextlib
import difflib
import hashlib
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from benchmark.adapters.errors import UsageError


def find_spec(env_id: str) -> EnvSpec:
    """Look a Gymnasium id up, after importing the module that it names. Without a version it means the latest."""
    module, _, name = env_id.rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if module:
        if not all(part.isidentifier() for part in module.split(".")):
            raise UsageError(f"{module!r} is not a module name. Write --env-id as my_module:MyEnv-v0.")
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # an import inside the user's module
            advice = "Install it, or run from the folder that holds it."
            raise UsageError(f"there is no module {module!r}. {advice}") from error
    if name in gym.registry:
        return gym.registry[name]
    if versions := [spec for spec in gym.registry.values() if spec.id == f"{name}-v{spec.version}"]:
        return max(versions, key=lambda spec: spec.version or 0)
    hint = suggest_ids(name, list(gym.registry))
    raise UsageError(f"there is no environment {name!r}. {hint}Name your own as my_module:MyEnv-v0.")


def suggest_ids(name: str, known: list[str]) -> str:
    """The closest of these ids and of envpool's, whatever the namespace, the case and the punctuation."""
    import envpool

    plain = {re.sub(r".*/|[\W_]", "", env_id).lower(): env_id for env_id in [name, *known, *envpool.list_all_envs()]}
    near = difflib.get_close_matches(next(iter(plain)), [key for key in plain if plain[key] != name], cutoff=0.6)
    return f"Did you mean {' or '.join(plain[key] for key in near)}? " if near else ""


def find_maker(make: Any, example: str) -> Callable[..., Any]:
    """The function that an adapter's argument `make` names."""
    if not isinstance(make, str) or ":" not in make:
        raise UsageError(f'--env-kwargs must name a function as module:name, such as {{"make": "{example}"}}.')
    try:
        function = pkgutil.resolve_name(make)
    except ImportError as error:
        advice = "Install that package, or run from your module's folder."
        raise UsageError(f"cannot import {make}: {error}. {advice}") from error
    except (AttributeError, ValueError) as error:
        raise UsageError(f'cannot find {make}: {error}. Correct "make" in --env-kwargs.') from error
    if not callable(function):
        raise UsageError(f'{make} is not a function. "make" in --env-kwargs must be one, such as {example}.')
    return function


def source_hash(env_id: str, env_kwargs: dict[str, Any]) -> str | None:
    """Of the modules that the id, its entry point and `make` name, so that an edit to any of them can be noticed."""
    if ":" not in env_id or env_id.startswith("envpool:"):
        return None
    spec = find_spec(env_id)
    entry = spec.entry_point or spec.vector_entry_point
    names = [env_id, entry if isinstance(entry, str) else getattr(entry, "__module__", "")]
    if isinstance(make := (spec.kwargs | env_kwargs).get("make"), str) and ":" in make:
        names.append(make)
        with contextlib.suppress(UsageError):  # a Unity scene's module imports only in the other Python
            names.append(getattr(find_maker(make, ""), "__module__", ""))
    digest = hashlib.sha256()
    for module in (name.partition(":")[0] for name in names if not name.startswith(__package__)):
        with contextlib.suppress(ImportError, ValueError, AttributeError, TypeError, OSError):  # it has no file
            file: Any = getattr(sys.modules.get(module), "__file__", None) or importlib.util.find_spec(module).origin  # type: ignore[union-attr]
            digest.update(Path(file).read_bytes())
    return digest.hexdigest()
