"""From a script's flags to a pool of the right kind."""

import contextlib
import functools
import inspect
import os
import re
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from benchmark.adapters.checks import check_wrappers
from benchmark.adapters.copies import Checked, Copies
from benchmark.adapters.errors import UsageError
from benchmark.adapters.pool import Pool
from benchmark.adapters.registry import find_spec, suggest_ids
from benchmark.adapters.vector import Vector, find_autoreset_mode
from benchmark.adapters.workers import Workers

MAX_COPIES = 4096
MAX_WORKERS = max(256, 4 * (os.cpu_count() or 1))


def open_pool(args: Any, seeds: list[int]) -> Any:
    """An environment for each seed, or more if they come in teams or in one batch. `args.render_mode` is optional.

    With "as_is" in --env-kwargs no mask is read, no `critic` group hidden, and no wrapper or missing mode refused.
    """
    kwargs = dict(args.env_kwargs)
    as_is = kwargs.pop("as_is", False)
    if not isinstance(as_is, bool):
        raise UsageError(f'"as_is" in --env-kwargs must be true or false, not {as_is!r}.')
    refuse_keys(kwargs, "render_mode")
    kwargs |= {"render_mode": args.render_mode} if getattr(args, "render_mode", None) else {}
    if args.env_id.startswith("envpool:"):  # as it is, which for a board game means without its mask
        import envpool

        task = args.env_id.removeprefix("envpool:")
        if task not in envpool.list_all_envs():
            raise UsageError(f"envpool has no environment {task!r}. {suggest_ids(task, [])}")
        return envpool.make_gymnasium(task, num_envs=len(seeds), env_seed=seeds, seed=0, num_threads=1, **kwargs)
    is_game = re.fullmatch("(ALE/|[^:]*NoFrameskip-)[^:]*", args.env_id) and args.env_id not in gym.registry
    if is_game and not hasattr(args, "atari_protocol"):
        raise UsageError(f"{args.env_id} is an Atari game: use ppo_atari.py.")
    return Pool(functools.partial(open_backend, args, len(seeds), kwargs, as_is), seeds, as_is)


def refuse_keys(kwargs: dict[str, Any], *names: str) -> None:
    for name in kwargs.keys() & names:
        raise UsageError(f"the script sets {name!r} itself. Remove it from --env-kwargs, and see --help.")


def open_backend(args: Any, count: int, kwargs: dict[str, Any], as_is: bool) -> Any:
    name = args.env_id.rpartition(":")[2]
    try:
        spec = find_spec(args.env_id)
        clips_rewards = str(spec.vector_entry_point).startswith("ale_py")
        if spec.vector_entry_point and not ((args.subprocess_envs or clips_rewards) and spec.entry_point):
            return open_vector(spec, args, count, kwargs, as_is)
        kind, most = (Workers, MAX_WORKERS) if args.subprocess_envs else (Copies, MAX_COPIES)
        if max(count, 0 if as_is else args.num_envs) > most:
            what = "processes" if args.subprocess_envs else "copies of a Gymnasium environment"
            raise UsageError(
                f"{args.num_envs:,} {what} would exhaust the memory. Lower --num-envs to {most:,} at most."
            )
        return kind(functools.partial(Checked, spec, kwargs, as_is), count)
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"{name} needs another package: {error}") from error
    except ImportError as error:
        if ":" in args.env_id and not args.env_id.startswith("gymnasium:"):
            raise  # from the user's own code, where the traceback helps
        raise UsageError(f"{name} cannot start: {error} {suggest_ids(name, [])}") from error
    except TypeError as error:
        match = re.search("unexpected keyword argument '(.*?)'", str(error))
        if not match or match[1] not in args.env_kwargs:
            raise
        raise UsageError(f"{name} takes no {match[1]!r}. Correct it in --env-kwargs, or remove it.") from error


def open_vector(spec: EnvSpec, args: Any, count: int, kwargs: dict[str, Any], as_is: bool) -> Vector:
    refuse_keys(kwargs, "num_envs", "vectorization_mode")
    entry: Any = spec.vector_entry_point
    maker = load_env_creator(entry) if isinstance(entry, str) else entry
    count = maker.count_rows(args, count) if hasattr(maker, "count_rows") else count
    takes_mode = "autoreset_mode" in kwargs and "autoreset_mode" in inspect.signature(maker).parameters
    mode = kwargs.get("autoreset_mode") if takes_mode else kwargs.pop("autoreset_mode", None)
    with contextlib.ExitStack() as cleanup:
        env = gym.make_vec(spec, count, vectorization_mode="vector_entry_point", **kwargs)
        cleanup.callback(env.close)
        if not as_is:
            check_wrappers(getattr(env, "simulator", env))
        if hasattr(env, "fit_to_run"):
            env.fit_to_run(args, as_is)
        if as_is and "autoreset_mode" not in env.metadata:
            mode = mode or "NextStep"
        time_limit = kwargs.get("max_episode_steps", spec.max_episode_steps)
        backend = Vector(env, find_autoreset_mode(env, mode), time_limit, as_is)
        cleanup.pop_all()
    return backend
