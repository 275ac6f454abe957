"""What the tools must know about a script beyond its flags. The script declares it in a dict at its top level:

    TRAITS = {"objective": "average", "peer": "ppo"}

The dict is read without executing the script. Scripts of version 0.1.0, and their forks, have none. Only for those are
the traits guessed from the names of the flags.
"""

import ast
import re
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from benchmark.common.cli import ToolError

OFF_POLICY_PEERS = ["sac", "sac-her", "ddpg", "dqn"]
CHOICES: dict[str, list[str | None]] = {
    "objective": ["discounted", "average"],
    "peer": ["ppo", "ppo-multimodal", "a2c", *OFF_POLICY_PEERS, None],
}
# With queue_size, any of these marks a fork of appo_atari.py or ga3c_atari.py.
ASYNCHRONOUS_FLAGS = {"rho_clip", "c_clip", "ppo_clip", "num_agents", "num_predictors", "num_trainers"}


@dataclass(frozen=True)
class Traits:
    objective: str = "discounted"
    memory: bool = False  # the policy is recurrent
    asynchronous: bool = False  # a seed does not fix the run
    off_policy: bool = False  # it learns from a replay buffer
    fixed_noise: bool = False  # a deterministic actor explores with noise that it cannot learn to lower
    peer: str | None = None  # the algorithm to time it against; None if no other library does the same work
    speed_flags: list[str] = field(default_factory=list)  # make it reach its steady state at once, to be timed


def read_traits(script: Path, flags: Collection[str]) -> Traits:
    """`flags` has the names of the fields of the script's Args."""
    return declared_traits(script) or guess_traits(flags)


def declared_traits(script: Path) -> Traits | None:
    try:
        module = ast.parse(script.read_bytes())
    except SyntaxError as error:
        raise ToolError(f"{script.name} is not valid Python: {error.msg}, in line {error.lineno}.") from None
    writes = [node for node in ast.walk(module) if writes_to_traits(node)]
    if not writes:
        return None
    declared = literal_assigned_to(writes[0], module) if len(writes) == 1 else None
    if not isinstance(declared, dict):
        raise ToolError(
            f"cannot read the TRAITS of {script.name}. Set them once, at the top level, to a dict of plain values, "
            'such as TRAITS = {"peer": "ppo"}.'
        )
    for name, value in declared.items():
        if problem := find_problem(name, value):
            raise ToolError(f"in the TRAITS of {script.name}, {problem}.")
    traits = Traits(**declared)
    if traits.peer and traits.off_policy != (traits.peer in OFF_POLICY_PEERS):
        raise ToolError(
            f"in the TRAITS of {script.name}, the peer {traits.peer!r} needs 'off_policy' to be "
            f"{not traits.off_policy}. Change one of the two."
        )
    return traits


def writes_to_traits(node: ast.AST) -> bool:
    """Whether it is the left side of `TRAITS = ...` or `TRAITS[key] = ...`, or the method in `TRAITS.update(...)`."""
    match node:
        case ast.Name(id="TRAITS", ctx=ast.Store()):
            return True
        case ast.Subscript(value=ast.Name(id="TRAITS"), ctx=ast.Store()):
            return True
        case ast.Attribute(value=ast.Name(id="TRAITS"), attr="update"):
            return True
    return False


def literal_assigned_to(target: ast.AST, module: ast.Module) -> Any:
    """None unless a statement at the top level assigns a literal to that name."""
    for statement in module.body:
        match statement:
            case ast.Assign(targets=[ast.Name() as name], value=value) | ast.AnnAssign(target=name, value=value):
                if name is target and value is not None:
                    try:
                        return ast.literal_eval(value)
                    except (ValueError, TypeError):
                        return None
    return None


def find_problem(name: Any, value: Any) -> str | None:
    names = [trait.name for trait in fields(Traits)]
    if name not in names:
        return f"{name!r} is unknown. Use one of: {', '.join(names)}"
    if name in CHOICES:
        valid, expected = value in CHOICES[name], f"one of {', '.join(map(repr, CHOICES[name]))}"
    elif name == "speed_flags":
        valid, expected = isinstance(value, list) and all(isinstance(word, str) for word in value), "a list of strings"
    else:
        valid, expected = isinstance(value, bool), "True or False"
    return None if valid else f"{name!r} must be {expected}, not {value!r}"


def guess_traits(flags: Collection[str]) -> Traits:
    return Traits(
        objective="discounted" if "gamma" in flags else "average",
        memory=any(re.search("memory|lstm|gru|rnn|sequence", name) for name in flags),
        asynchronous="queue_size" in flags and not ASYNCHRONOUS_FLAGS.isdisjoint(flags),
        off_policy="buffer_size" in flags,
        fixed_noise="exploration_noise" in flags,
        peer=guess_peer(flags),
        speed_flags=["--critic-warm-up=0"] if "critic_warm_up" in flags else [],
    )


def guess_peer(flags: Collection[str]) -> str | None:
    if "buffer_size" not in flags:
        if "ent_coef" not in flags or "memory_size" in flags:
            return None
        return "ppo" if "update_epochs" in flags else "a2c"
    if "td3" in flags:
        return "ddpg"
    if "n_sampled_goal" in flags:
        return "sac-her"
    return "sac" if "tau" in flags and "hidden_size" in flags else "dqn"
