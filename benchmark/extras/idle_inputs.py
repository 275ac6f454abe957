"""Inputs that never varied while a policy trained, and may wake in the task that --init-from takes it to.

Such an input was always 0, so its weights are still the random ones that they began as. Once it moves, however
little, the normaliser scales it up to unit variance. With those weights at 0 the networks compute what they did,
and they can still learn to use it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def find_idle(module: Any) -> Tensor:
    """For each input that the networks in this module are given, whether it has been 0 so far."""
    if hasattr(module, "encoders"):  # their features: those that the actor sees, its memory, and then the critic's
        device, memory = module.value_norm.mean.device, module.gru.hidden_size if module.gru else 0
        parts = [torch.zeros(x.size, dtype=torch.bool) if [*x.parameters()] else find_idle(x) for x in module.encoders]
        parts.insert(module.num_visible, torch.zeros(memory, dtype=torch.bool))
        return torch.cat([part.to(device) for part in parts])
    norm: Any = getattr(module, "obs_norm", None)
    if not hasattr(norm, "CONSTANT"):  # pixels are never magnified
        return torch.zeros(0, dtype=torch.bool)
    idle = ((norm.std == norm.CONSTANT) | (norm.var == 0)) & (norm.count > 0)
    if hasattr(module, "normalise"):  # which passes an action mask on as it is
        idle &= module.normalise(norm.mean[None].clone())[0] == 0
    return idle


def first_layers(module: Any, action_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each weight that reads the module's inputs, along its axis 1, and which of those are idle."""
    idle = find_idle(module)
    networks = {name: x for name, x in module.named_children() if name != "encoders" and [*x.parameters()]}
    for name in [name for name, x in networks.items() if isinstance(x, nn.ModuleList)]:  # of whole networks
        networks |= {f"{name}.{index}": x for index, x in enumerate(networks.pop(name))}
    for index, (name, network) in enumerate(networks.items() if idle.any() else ()):
        weight = next((x for x in network.parameters() if x.ndim > 1), None)
        is_head = index > 0 and not [*network.children()] and not isinstance(network, nn.RNNCellBase)
        seen = idle[getattr(module, "columns", slice(None))] if name == "actor" else idle
        if weight is None or is_head:
            continue
        if hasattr(module, "encoders") or weight.shape[1] in (len(seen), len(seen) + action_size):
            yield weight, seen[: weight.shape[1]].nonzero()[:, 0]


@torch.no_grad()
def disconnect_idle_inputs(agent: nn.Module, copies: list[nn.Module], action_size: int) -> None:
    """`copies` are of the agent or of one of its networks, as a target network is."""
    columns = {weight: idle for module in agent.modules() for weight, idle in first_layers(module, action_size)}
    first = {f".{name}": weight for name, weight in agent.named_parameters() if weight in columns}
    for module in (agent, *copies):
        for name, weight in module.named_parameters():
            for whole_name, original in first.items():
                if whole_name.endswith(f".{name}") and weight.shape == original.shape:
                    weight.index_fill_(1, columns[original], 0)
