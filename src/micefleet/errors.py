"""The errors that users see, and the wording that messages share."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_OPEN, _CLOSE = "\x02", "\x03"


class InputError(ValueError):
    """The user's table or settings are at fault. The message gives the subject, cause and remedy.

    `str` gives it whole. `redacted` and `repr`, which reach alerts and logs, lack what `private` marked.
    """

    def __init__(self, message: str = "") -> None:
        self.marked, self.redacted = message, re.sub(f"(?s){_OPEN}.*?{_CLOSE}", "[value withheld]", message)
        super().__init__(self.redacted)

    def __str__(self) -> str:
        return _unmarked(self.marked)


def private(text: object) -> str:
    """Mark the part of an InputError's message that comes from the table's cells."""
    return f"{_OPEN}{_unmarked(str(text))}{_CLOSE}"


def _unmarked(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


class StoreError(RuntimeError):
    """Storage is damaged, out of reach or in use by another run."""


class NoWorkers(StoreError):
    """No worker joined the cluster in the time allowed."""


class DamageError(StoreError):
    """Part of a store is missing, truncated or altered."""

    def __init__(self, store: str, key: str, cause: str) -> None:
        super().__init__(store, key, cause)
        self.store, self.key, self.cause = store, key, cause

    @property
    def problem(self) -> str:
        return f"{self.store}/{self.key} {self.cause}"

    def __str__(self) -> str:
        return f"{self.problem}; restore it, or run again with overwrite."


class QualityError(RuntimeError):
    """A run finished, but failed a quality check."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(items: Iterable[str], most: int = 10) -> str:
    every = list(items)
    return ", ".join(every[:most]) + (f" and {len(every) - most:,} more" if len(every) > most else "")


def suggestion(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name, as the last clause of a message."""
    names = list(known)
    by_folded = {other.casefold(): other for other in names}
    if close := get_close_matches(name.casefold(), by_folded, n=1):
        return f"did you mean {by_folded[close[0]]!r}?"
    return "choose from " + ", ".join(map(repr, names[:12])) + (" and others." if len(names) > 12 else ".")
