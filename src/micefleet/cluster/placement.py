"""A chain's blocks as one whole, however many shards hold them."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from micefleet.numerics.sums import tree_total
from micefleet.sampler.shard import Fill, Filled, Question, Shard, even_ranges
from micefleet.store.checkpoints import Checkpoint, Part


class Hosts(Protocol):
    """Places that can hold a shard each."""

    def __len__(self) -> int: ...

    def resident_blocks(self) -> int:
        """How many blocks each may keep in memory."""

    def call(self, attempt: str, ranges: Sequence[range], request: str, *arguments: Any) -> list[Any]:
        """`WorkerCache.serve` on the first hosts, one for each range. Lists in the answers are joined."""

    def changed(self) -> bool:
        """Whether hosts have come or gone since these were chosen."""


class PlacedBlocks:
    def __init__(self, hosts: Hosts, blocks: int, chain: int | None = None) -> None:
        """Opening the blocks of a numbered `chain` frees whatever its earlier attempts left behind."""
        self.hosts, self.blocks = hosts, blocks
        self.ranges = even_ranges(blocks, min(len(hosts), blocks))
        # A step that a lost attempt left running can never touch this attempt's shards.
        self.attempt = f"{secrets.token_hex(8) if chain is None else chain}/{secrets.token_hex(8)}"

    def _call(self, request: str, *arguments: Any) -> list[Any]:
        return self.hosts.call(self.attempt, self.ranges, request, *arguments)

    def open(self, restore: tuple[Checkpoint, list[Part]] | None) -> None:
        self._call("open", self.hosts.resident_blocks(), restore)

    def close(self) -> None:
        self._call("close")

    def save(self, checkpoint: Checkpoint) -> list[Part]:
        return self._call("save", checkpoint)

    def visit(self, function: Callable[[Shard], list[Any]]) -> list[Any]:
        """What a picklable function finds in each shard, joined in block order."""
        return self._call("visit", function)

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
                fill = replace(fill, donations=dict(self._call("donations", fill, split)))
        return tree_total(self._call("step", fill, query))
