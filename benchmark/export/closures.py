"""What a policy from `load_policy` holds in its closure: its networks and, if it is recurrent, its memory."""

import inspect
from dataclasses import dataclass
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from benchmark.export.observations import Policy, Recording


def variables(policy: Policy) -> list[CellType]:
    """The variables that a function encloses, and those of the functions among them."""
    functions, cells = [policy], {}
    while functions:
        for cell in getattr(functions.pop(), "__closure__", None) or ():
            if id(cell) not in cells and cell != CellType():  # an empty one was never assigned
                cells[id(cell)] = cell
                if inspect.isfunction(cell.cell_contents):
                    functions.append(cell.cell_contents)
    return list(cells.values())


def networks(policy: Policy) -> list[nn.Module]:
    return [cell.cell_contents for cell in variables(policy) if isinstance(cell.cell_contents, nn.Module)]


@dataclass
class Part:
    """One tensor of a memory."""

    batch_axis: int
    row_shape: torch.Size
    dtype: torch.dtype


class Memory:
    """The enclosed tensors that follow the size of the batch, seen as one float32 [batch, size].

    They may stand in several variables, and in tuples, lists or dicts.
    """

    def __init__(self, policy: Policy, recording: Recording) -> None:
        cells = variables(policy)

        def shapes_after(rows: int) -> list[list[torch.Size]]:
            policy(recording.observations(np.zeros(rows, int)), np.ones(rows, bool))
            return [[x.shape for x in tree_leaves(cell.cell_contents) if isinstance(x, Tensor)] for cell in cells]

        found = [entry for entry in zip(cells, shapes_after(2), shapes_after(3)) if entry[1] != entry[2]]
        self.cells = [cell for cell, _, _ in found]
        tensors, self.nesting = tree_flatten(self.contents)
        self.parts = []
        for tensor, other_shape in zip(tensors, [shape for _, shapes, _ in found for shape in shapes], strict=True):
            axis = int(np.argmax(np.not_equal(tensor.shape, other_shape)))
            self.parts.append(Part(axis, tensor.select(axis, 0).shape, tensor.dtype))
        self.size = sum(part.row_shape.numel() for part in self.parts)

    @property
    def contents(self) -> list[Any]:
        return [cell.cell_contents for cell in self.cells]

    @contents.setter
    def contents(self, values: list[Any]) -> None:
        for cell, value in zip(self.cells, values):
            cell.cell_contents = value

    def read(self) -> Tensor:
        tensors = [x.movedim(part.batch_axis, 0) for x, part in zip(tree_leaves(self.contents), self.parts)]
        return torch.cat([x.reshape(x.shape[0], -1).float() for x in tensors], 1)

    def write(self, memory: Tensor) -> None:
        columns = memory.split([part.row_shape.numel() for part in self.parts], 1)
        tensors = [
            x.reshape(-1, *part.row_shape).movedim(0, part.batch_axis).to(part.dtype)
            for x, part in zip(columns, self.parts)
        ]
        self.contents = tree_unflatten(tensors, self.nesting)
