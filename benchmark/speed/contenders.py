"""What benchmark.speed can time: variants of the script, and the peers that can do the same work."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmark.common.traits import Traits

SB3_DEFAULT_BATCH = 2048


class Contender(NamedTuple):
    description: str
    share: float = 1  # of --steps, so that a slow one takes about as long as a fast one
    flags: tuple[str, ...] | None = None  # for the script; None for one of benchmark.speed.peers
    needs: str = "envpool"  # the module that must be installed
    matches: Callable[[Traits, dict[str, Any]], bool] = lambda traits, args: True  # can it do what this script does?
    batch_size: int | None = None  # if it is not the script's


def has_mixed_precision(traits: Traits, args: dict[str, Any]) -> bool:
    return "mixed_precision" in args


def learns_from_rollouts(traits: Traits, args: dict[str, Any]) -> bool:
    return not traits.off_policy and "num_steps" in args and traits.peer != "ppo-multimodal"


def is_in_rl_games(traits: Traits, args: dict[str, Any]) -> bool:
    """Its PPO is set up for a Gaussian policy, which is the kind that has a loss for means out of bounds."""
    return traits.peer == "ppo" and "bound_coef" in args and not args.get("critic_only")


def is_in_sb3(traits: Traits, args: dict[str, Any]) -> bool:
    """It has no memory, no privileged critic, and none of the extra critic steps that our A2C takes by default."""
    if args.get("memory_size") or args.get("critic_only"):
        return False
    return traits.peer is not None and (traits.off_policy or args.get("critic_steps", 1) == 1)


CONTENDERS = {
    "script": Contender("the script", flags=()),
    "compile": Contender("the script, --compile", flags=("--compile",)),
    "track": Contender("the script, --track (offline)", flags=("--track",)),
    "float32": Contender(
        "the script, --no-mixed-precision", flags=("--no-mixed-precision",), matches=has_mixed_precision
    ),
    "baseline": Contender("the baseline script", flags=()),
    "envpool": Contender("bare envpool, random actions", share=1.5),
    "rl_games": Contender("rl_games, same settings", share=0.5, needs="rl_games", matches=is_in_rl_games),
    "rl_games-compile": Contender(
        "rl_games, same settings, compiled", share=0.5, needs="rl_games", matches=is_in_rl_games
    ),
    "sb3": Contender("Stable-Baselines3, same settings", share=0.3, needs="stable_baselines3", matches=is_in_sb3),
    "sb3-envpool": Contender(
        "Stable-Baselines3, same settings, on envpool", share=0.5, needs="stable_baselines3", matches=is_in_sb3
    ),
    "sb3-defaults": Contender(
        "Stable-Baselines3, its defaults",
        share=0.04,
        needs="stable_baselines3",
        matches=learns_from_rollouts,
        batch_size=SB3_DEFAULT_BATCH,
    ),
}
USUAL = ["envpool", "rl_games", "sb3", "sb3-defaults"]


class Racer(NamedTuple):
    """A contender in a race to a score, where a library runs on its own settings instead of the script's."""

    description: str
    peer: str | None = None  # its name in benchmark.speed.peers; None for a script


RACERS = {
    "script": Racer("the script"),
    "baseline": Racer("the baseline script"),
    "rl_games": Racer("rl_games, its settings", "rl_games-published"),
    "rl_games-compile": Racer("rl_games, its settings, compiled", "rl_games-published-compile"),
    "sb3": Racer("Stable-Baselines3, its zoo's settings", "sb3-zoo"),
    "sb3-envpool": Racer("Stable-Baselines3, its zoo's settings, on envpool", "sb3-zoo-envpool"),
}


def usual_racers(env_id: str) -> list[str]:
    """One environment steps faster in Gymnasium, but its Humanoid-v4 observes contact forces that envpool's lacks."""
    return ["rl_games", "sb3-envpool" if env_id == "Humanoid-v4" else "sb3"]
