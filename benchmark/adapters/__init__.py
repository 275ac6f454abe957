r"""Every simulator that envpool lacks, behind envpool's interface. Importing this package also registers three ids.

python -m algos.ppo_discrete --env-id benchmark.adapters:PettingZoo-v0 --num-envs 30 \
    --env-kwargs '{"make": "mpe2.simple_spread_v4:parallel_env"}'
"""

import gymnasium as gym

from benchmark.adapters.actions import in_own_form
from benchmark.adapters.masks import adapt_board_game
from benchmark.adapters.opening import open_pool
from benchmark.adapters.registry import source_hash
from benchmark.adapters.waiting import skip_waits

__all__ = ["adapt_board_game", "in_own_form", "open_pool", "skip_waits", "source_hash"]

gym.register("PettingZoo-v0", vector_entry_point="benchmark.adapters.multi_agent:ParallelAgents")
gym.register("Unity-v0", vector_entry_point="benchmark.adapters.unity:UnityAgents")
gym.register("Batched-v0", vector_entry_point="benchmark.adapters.batched:BatchedArrays")
