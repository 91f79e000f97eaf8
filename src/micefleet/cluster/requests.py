"""What a chain can ask of each shard that holds some of its blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from micefleet.sampler.shard import Fill, Question, Shard
from micefleet.store.checkpoints import Checkpoint, Part


@dataclass(frozen=True)
class OpenShard:
    #: How many of its blocks stay in memory.
    resident: int
    restore: tuple[Checkpoint, list[Part]] | None


@dataclass(frozen=True)
class StepShard:
    """Its answers are added up on the way back."""

    fill: Fill | None
    query: Question | None


@dataclass(frozen=True)
class VisitShard:
    #: It must pickle.
    function: Callable[[Shard], list[Any]]


@dataclass(frozen=True)
class CloseShard:
    pass


Request = OpenShard | StepShard | VisitShard | CloseShard
