"""A chain's blocks as one whole, however many shards hold them."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from micefleet.cluster.requests import CloseShard, OpenShard, Request, StepShard, VisitShard
from micefleet.numerics.blas import numeric_environment
from micefleet.numerics.sums import tree_total
from micefleet.sampler.shard import Fill, Filled, Question, Shard, even_ranges
from micefleet.store.checkpoints import Checkpoint, Part


class Hosts(Protocol):
    """Places that can hold a shard each."""

    def __len__(self) -> int: ...

    def resident_blocks(self) -> int:
        """How many blocks each may keep in memory."""

    def call(self, attempt: str, ranges: Sequence[range], request: Request) -> list[Any]:
        """`WorkerCache.serve` on the first hosts, one for each range. Lists in the answers are joined."""

    def changed(self) -> bool:
        """Whether hosts have come or gone since these were chosen."""


def _saved_parts(checkpoint: Checkpoint, shard: Shard) -> list[Part]:
    return checkpoint.write_cells(list(shard.blocks.values()))


def _donations(fill: Fill, blocks: Sequence[int], shard: Shard) -> list[Any]:
    return list(shard.donations(fill, blocks).items())


def _environment(shard: Shard) -> list[dict[str, str]]:
    return [numeric_environment()]


class PlacedBlocks:
    def __init__(self, hosts: Hosts, blocks: int, chain: int | None = None) -> None:
        """Opening the blocks of a numbered `chain` frees whatever its earlier attempts left behind."""
        self.hosts, self.blocks = hosts, blocks
        self.ranges = even_ranges(blocks, min(len(hosts), blocks))
        # A step that a lost attempt left running can never touch this attempt's shards.
        self.attempt = f"{secrets.token_hex(8) if chain is None else chain}/{secrets.token_hex(8)}"

    def _call(self, request: Request) -> list[Any]:
        return self.hosts.call(self.attempt, self.ranges, request)

    def open(self, restore: tuple[Checkpoint, list[Part]] | None) -> None:
        self._call(OpenShard(self.hosts.resident_blocks(), restore))

    def close(self) -> None:
        self._call(CloseShard())

    def save(self, checkpoint: Checkpoint) -> list[Part]:
        return self.visit(partial(_saved_parts, checkpoint))

    def environments(self) -> list[dict[str, str]]:
        """The numeric environment of each shard's process."""
        return self.visit(_environment)

    def visit(self, function: Callable[[Shard], list[Any]]) -> list[Any]:
        """What a picklable function finds in each shard, joined in block order."""
        return self._call(VisitShard(function))

    def step(self, fill: Fill | None, query: Question | None) -> tuple[Filled | None, Any]:
        if fill and len(self.ranges) > 1:
            borders = [own.start for own in self.ranges[1:]]
            split = [
                number
                for group in fill.groups(self.blocks)
                if len(group) > 1 and any(group.start < border < group.stop for border in borders)
                for number in group
            ]
            if split:
                fill = replace(fill, donations=dict(self.visit(partial(_donations, fill, split))))
        return tree_total(self._call(StepShard(fill, query)))
