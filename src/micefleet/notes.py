"""What a run has to say about its own work."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Note:
    """Logic reads the `code` and `values`. The `text` is for display alone."""

    code: str
    #: A clause with no capital or full stop, to follow the name of its column or table.
    text: str
    #: Plain JSON.
    values: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.text
