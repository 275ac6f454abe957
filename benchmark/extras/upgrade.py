"""Format 1 of a run directory, as releases 35cbc67 and fef73e0 wrote it, turned into format 2 in memory."""

import contextlib
import functools
import hashlib
import json
import math
import operator
import sys
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from benchmark import adapters
from benchmark.adapters.errors import UsageError
from benchmark.common.scripts import successor

MASK = "action_mask"


def upgrade(config: dict[str, Any], checkpoint: dict[str, Any]) -> None:
    """Change both in place. What is stored decides and the script's name does not, so a fork's run is served too."""
    folder = config["script"].parent
    if isinstance(config["format"], int) and config["format"] > 2:
        raise UsageError(f"{folder} has format {config['format']}, from a later release. Upgrade BriskRL to open it.")
    try:
        if config["format"] != 1:
            raise ValueError(f"its format is {config['format']!r}")
        upgrade_flags(config)
        checkpoint["spaces"] = upgrade_spaces(checkpoint["spaces"], config)
        upgrade_weights(config, checkpoint)
        if script := successor(config.setdefault("source_sha256", "")):  # it loads the run without a warning
            config["source_sha256"] = hashlib.sha256(script.read_bytes()).hexdigest()
    except UsageError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(
            f"{folder} is damaged, or its script stored other things ({cause}). "
            f"Restore its config.json and checkpoint from a copy, or load it with {config['script']}."
        ) from error
    config["format"] = 2


def upgrade_flags(config: dict[str, Any]) -> None:
    """Give the run the network and the task that it had, where today's defaults would give it others."""
    args = config["args"]
    if "tanh_actor" not in args:
        args["tanh_actor"] = True
        config["implied"] = {"tanh_actor": True, "hidden_size": args.get("hidden_size")}  # see `fit_to`
    if config["backend"] != "envpool":  # no mask was read from `info`, and the actor saw a `critic` group
        args["env_kwargs"]["as_is"] = True
    elif args["env_id"].startswith("MetaWorld/"):  # its goal was hidden
        args["env_kwargs"].setdefault("partially_observable", True)
    elif args["env_id"] == "Play2048-v1":  # its legal_action_mask was not read
        args["env_id"] = "envpool:Play2048-v1"


def upgrade_weights(config: dict[str, Any], checkpoint: dict[str, Any]) -> None:
    checkpoint.setdefault("reward_unit", {"largest": 0.0, "size": 1.0})  # 35cbc67 did not scale rewards

    def shifted(name: str) -> str:
        network, _, rest = name.partition(".")
        index, dot, rest = rest.partition(".")
        return f"actor.{int(index) - 1}{dot}{rest}" if network == "actor" and index else name

    if checkpoint["agent"].pop("actor.0.columns", None) is not None:  # --critic-only put a layer before the actor's
        checkpoint["agent"] = {shifted(name): x for name, x in checkpoint["agent"].items()}
        config["layers"] = [[shifted(name), kind] for name, kind in config["layers"]]


def upgrade_spaces(old: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """The fields of today's `Spaces`, of which a script ignores those that it lacks."""
    if "height_axis" in old:  # the scripts for one image
        return old | {"width_axis": old["height_axis"] + 1}
    if "obs_entries" in old:
        return upgrade_multimodal(old)
    layouts = dict(list_layouts(old["obs_layout"], ()))
    shapes = old.get("obs_shape")
    found = recover_shapes(old, layouts, config) if shapes is None else [at(shapes, keys) for keys in layouts]
    entries = [make_entry(keys, shape, layouts[keys]) for keys, shape in zip(layouts, found)]
    discrete = {"counts": old.get("action_counts"), "start": old.get("action_start")}
    return old | dict(entries=entries, discrete=discrete, obs_origin=old.get("obs_origin") or [0.0] * old["obs_size"])


def upgrade_multimodal(old: dict[str, Any]) -> dict[str, Any]:
    entries, layouts = [], []
    for x in old["obs_entries"]:
        shape = at(old["obs_shape"], x["path"])
        is_image = x["kind"] == "image" and (x["dtype"] == "uint8" or len(shape) > 2)
        entries.append(make_entry(x["path"], shape, x["layout"]) | {"is_image": is_image})
        layouts.append(x | {"sides": (x["height_axis"], x["height_axis"] + 1)})
    spaces = old | dict(entries=entries, layouts=layouts, discrete=None)
    if np.dtype(old["action_dtype"]).kind != "f":  # the bounds were each part's first and last choice
        counts = np.subtract(old["action_high"], old["action_low"]) + 1
        spaces |= dict(discrete={"counts": counts.tolist(), "start": old["action_low"]}, action_low=[], action_high=[])
    return spaces


def at(nested: Any, keys: tuple[Any, ...]) -> Any:
    return functools.reduce(operator.getitem, keys, nested)


def list_layouts(layout: Any, keys: tuple[Any, ...]) -> list[tuple[tuple[Any, ...], Any]]:
    """Each array's keys and layout: None for numbers, a Discrete's values, or a tuple of those for a MultiDiscrete."""
    if not isinstance(layout, dict):
        return [(keys, layout)]
    return [found for key, part in layout.items() for found in list_layouts(part, (*keys, key))]


def make_entry(keys: tuple[Any, ...], shape: Any, layout: Any) -> dict[str, Any]:
    choices = [layout] if isinstance(layout, list) else list(layout or ())
    return {"keys": list(keys), "shape": list(shape), "choices": choices}


def recover_shapes(old: dict[str, Any], layouts: dict[Any, Any], config: dict[str, Any]) -> list[Any]:
    """35cbc67 stored only the total size. The environment knows the shapes; without it, the arrays count as flat."""
    sizes = {keys: len(values) for keys, values in layouts.items() if values}
    env_id, kwargs = config["args"]["env_id"], json.dumps(config["args"]["env_kwargs"])
    try:
        space = observation_space(env_id if ":" in env_id or "as_is" in kwargs else f"envpool:{env_id}", kwargs)
        shapes = {keys: at(space, keys).shape for keys in layouts}
        if (size := sum(sizes.get(keys) or math.prod(shapes[keys]) for keys in layouts)) == old["obs_size"]:
            return list(shapes.values())
        cause = f"its observations have {size} numbers, and had {old['obs_size']}"
    except Exception as error:  # whatever keeps a user's environment from starting
        cause = str(error)
    shapes = dict.fromkeys(sizes, ())
    if "goal_shape" in old:
        shapes |= dict.fromkeys([("achieved_goal",), ("desired_goal",)], old["goal_shape"])
    if old.get("mask_start") is not None:
        shapes[MASK,] = [int(np.sum(old["action_counts"]))]
    if len(layouts) > len(shapes) + 1:
        raise UsageError(
            f"the run did not store the shapes of its observations, and {env_id} cannot tell them ({cause}). "
            f"Make that environment available, or load the run with {config['script']}."
        )
    rest = old["obs_size"] - sum(sizes.get(keys) or math.prod(shape) for keys, shape in shapes.items())
    return [shapes.get(keys, [rest]) for keys in layouts]


@functools.cache
def observation_space(env_id: str, kwargs: str) -> Any:
    args = SimpleNamespace(env_id=env_id, env_kwargs=json.loads(kwargs), num_envs=1, subprocess_envs=False)
    with contextlib.closing(adapters.open_pool(args, [0])) as pool:
        return pool.single_observation_space


def fit_to(run: Any, config: dict[str, Any], checkpoint: dict[str, Any]) -> None:
    """Let a new run start from a stored one with no further flags. Call it before the directory is claimed."""
    if "implied" in config and hasattr(run.args, "tanh_actor"):  # 35cbc67's PPO had a tanh actor, and one width
        rebuild_agent(run, tanh_actor=True, hidden_size=run.args.hidden_size or config["implied"]["hidden_size"])
    elif "tanh_actor" in run.config.get("derived", ()) and run.args.tanh_actor != config["args"].tanh_actor:
        rebuild_agent(run, tanh_actor=config["args"].tanh_actor)
    saved, now = checkpoint["spaces"], run.spaces
    if getattr(now, "mask_columns", None) and not saved.mask_columns and now.discrete == saved.discrete:
        add_mask(run, checkpoint)


def rebuild_agent(run: Any, **flags: Any) -> None:
    """`train` holds the agent and its optimizer, so they are built again in place."""
    script, args, agent = sys.modules[type(run).__module__], run.args, run.state["agent"]
    vars(args).update(flags)
    type(agent).__init__(agent, args, run.spaces)
    type(run.state["optimizer"]).__init__(run.state["optimizer"], agent.to(run.device), args)
    run.config["args"] |= flags
    for record in (run.facts, run.config):
        record["tanh_actor"] = args.tanh_actor
    run.config["layers"] = script.list_layers(agent)


def add_mask(run: Any, checkpoint: dict[str, Any]) -> None:
    """The source did not read the task's mask, which is now the first of the inputs. It starts with weights of 0."""
    saved, (mask, *others) = checkpoint["spaces"], run.spaces.entries
    if [(x.shape, x.choices) for x in others] != [(x.shape, x.choices) for x in saved.entries]:
        return
    checkpoint["spaces"] = replace(saved, entries=run.spaces.entries, obs_origin=[0.0] * mask.size + saved.obs_origin)
    for name, network in run.state.items():
        for key, new in network.state_dict().items() if isinstance(network, nn.Module) else ():
            old: Tensor = checkpoint.get(name, {}).get(key, new)
            if old.ndim and new.shape == (*old.shape[:-1], mask.size + old.shape[-1]):
                checkpoint[name][key] = nn.functional.pad(old, (mask.size, 0), value=key.endswith(".std"))
