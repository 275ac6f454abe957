r"""Other simulators as Gymnasium vector environments. Importing this package registers them.

python -m algos.ppo_discrete --env-id benchmark.adapters:PettingZoo-v0 --num-envs 30 --eval-episodes 30 \
    --env-kwargs '{"make": "mpe2.simple_spread_v4:parallel_env"}'
"""

import gymnasium as gym

gym.register("PettingZoo-v0", vector_entry_point="benchmark.adapters.multi_agent:ParallelAgents")
gym.register("Unity-v0", vector_entry_point="benchmark.adapters.unity:UnityAgents")
gym.register("Batched-v0", vector_entry_point="benchmark.adapters.batched:BatchedArrays")
