"""What benchmark.speed can time, and how each is started: variants of the script, and peers that do the same work."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.common.processes import Child, python_path
from benchmark.common.scripts import ALGOS
from benchmark.common.traits import Traits

POLL_SECONDS = 0.02
SB3 = "stable_baselines3"


class Contender(NamedTuple):
    description: str
    flags: tuple[str, ...] | None = None  # for the script; None for one of benchmark.speed.peers
    needs: str = "envpool"  # the module that must be installed
    matches: Callable[[Traits, dict[str, Any]], bool] = lambda traits, args: True  # can it do what this script does?
    share: float = 1  # of --steps, so that a slow one takes about as long as a fast one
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
    "script": Contender("the script", ()),
    "baseline": Contender("the baseline script", ()),
    "compile": Contender("the script, --compile", ("--compile",)),
    "track": Contender("the script, --track (offline)", ("--track",)),
    "float32": Contender("the script, --no-mixed-precision", ("--no-mixed-precision",), matches=has_mixed_precision),
    "envpool": Contender("bare envpool, random actions", share=1.5),
    "rl_games": Contender("rl_games, same settings", None, "rl_games", is_in_rl_games, share=0.5),
    "rl_games-compile": Contender("rl_games, same settings, compiled", None, "rl_games", is_in_rl_games, share=0.5),
    "sb3": Contender("Stable-Baselines3, same settings", None, SB3, is_in_sb3, share=0.3),
    "sb3-envpool": Contender("Stable-Baselines3, same settings, on envpool", None, SB3, is_in_sb3, share=0.5),
    "sb3-defaults": Contender(
        "Stable-Baselines3, its defaults", None, SB3, learns_from_rollouts, 0.04, batch_size=2048
    ),
}
USUAL = ["envpool", "rl_games", "sb3", "sb3-defaults"]
# Those that can race, where a library runs on its own settings instead of the script's.
RACERS = {
    "script": "the script",
    "baseline": "the baseline script",
    "rl_games": "rl_games, its settings",
    "rl_games-compile": "rl_games, its settings, compiled",
    "sb3": "Stable-Baselines3, its zoo's settings",
    "sb3-envpool": "Stable-Baselines3, its zoo's settings, on envpool",
}


def usual_racers(env_id: str, traits: Traits) -> list[str]:
    """One environment steps faster in Gymnasium, but its Humanoid-v4 observes contact forces that envpool's lacks."""
    sb3 = "sb3-envpool" if env_id == "Humanoid-v4" else "sb3"
    return [sb3] if traits.off_policy else ["rl_games", sb3]


def peer_words(name: str, sample: Path, steps: int, out_dir: Path) -> list[str]:
    return ["-m", "benchmark.speed.peers", name, str(sample), str(steps), str(out_dir)]


def launch(words: list[str], out_dir: Path) -> Child:
    variables = {"WANDB_MODE": "offline", **python_path(ALGOS.parent)}
    return Child([sys.executable, *words], out_dir / "output.log", variables)
