"""What the tools must know about a script beyond its flags. The script declares it in a dict at its top level:

    TRAITS = {"objective": "average", "peer": "ppo"}

The dict is read without executing the script. What it leaves out has the default, as has everything if there is none.
"""

import ast
import contextlib
import dataclasses
from pathlib import Path
from typing import Literal

import pydantic
from pydantic import StrictBool

from benchmark.common.cli import ToolError

OFF_POLICY_PEERS = ["sac", "sac-her", "ddpg", "dqn"]


@pydantic.dataclasses.dataclass(frozen=True)
class Traits:
    objective: Literal["discounted", "average"] = "discounted"
    memory: StrictBool = False  # the policy is recurrent
    asynchronous: StrictBool = False  # a seed does not fix the run
    off_policy: StrictBool = False  # it learns from a replay buffer
    fixed_noise: StrictBool = False  # a deterministic actor explores with noise that it cannot learn to lower
    peer: Literal["ppo", "ppo-multimodal", "a2c", "sac", "sac-her", "ddpg", "dqn", None] = None  # to time it against
    speed_flags: list[str] = dataclasses.field(default_factory=list)  # make it reach its steady state at once


def declaration(script: Path) -> dict:
    try:
        module = ast.parse(script.read_bytes())
    except SyntaxError as error:
        raise ToolError(f"{script.name} is not valid Python: {error.msg}, in line {error.lineno}.") from None
    writes = [node for node in ast.walk(module) if writes_to_traits(node)]
    if not writes:
        return {}
    for statement in module.body:
        match statement:
            case ast.Assign(targets=[name], value=ast.Dict() as value) | ast.AnnAssign(name, _, ast.Dict() as value):
                if writes == [name] and isinstance(name, ast.Name):
                    with contextlib.suppress(ValueError, TypeError):
                        return ast.literal_eval(value)
    raise ToolError(
        f"cannot read the TRAITS of {script.name}. Set them once, at the top level, to a dict of plain values, "
        'such as TRAITS = {"peer": "ppo"}.'
    )


def writes_to_traits(node: ast.AST) -> bool:
    """Whether it is the left side of `TRAITS = ...` or `TRAITS[key] = ...`, or the method in `TRAITS.update(...)`."""
    match node:
        case ast.Name("TRAITS", ast.Store()) | ast.Subscript(ast.Name("TRAITS"), _, ast.Store()):
            return True
        case ast.Attribute(ast.Name("TRAITS"), "update"):
            return True
    return False


def read_traits(script: Path) -> Traits:
    declared, where = declaration(script), f"in the TRAITS of {script.name}"
    names = [trait.name for trait in dataclasses.fields(Traits)]
    if unknown := [name for name in declared if name not in names]:
        raise ToolError(f"{where}, {unknown[0]!r} is unknown. Use one of: {', '.join(names)}.")
    try:
        traits = Traits(**declared)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise ToolError(f"{where}, {problem['loc'][0]!r} is {problem['input']!r}. {problem['msg']}.") from None
    if traits.peer and traits.off_policy != (traits.peer in OFF_POLICY_PEERS):
        raise ToolError(f"{where}, the peer {traits.peer!r} needs 'off_policy' to be {not traits.off_policy}.")
    return traits
