"""Python objects that Arrow would not give back exactly, as JSON with type tags. Nothing is evaluated."""

import base64
import datetime
import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

_ISO = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}
_READERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "bytes": base64.b64decode,
    "Decimal": Decimal,
    "UUID": UUID,
    "complex": complex,
    "NAType": lambda _: pd.NA,
    "NaTType": lambda _: pd.NaT,
    "Timestamp": pd.Timestamp,
    "Timedelta": pd.Timedelta,
    "timedelta": lambda parts: datetime.timedelta(*parts),
    "Interval": lambda parts: pd.Interval(*parts),
    "Period": lambda parts: pd.Period(*parts),
    "ndarray": lambda parts: np.array(*parts),
    **{name: cls.fromisoformat for name, cls in _ISO.items()},  # type: ignore[attr-defined]
}


def dumps(value: Any) -> str:
    """Raises TypeError for an object of a type that has no tag."""
    return json.dumps(_tagged(value), ensure_ascii=True)


def loads(text: str) -> Any:
    return json.loads(text, object_hook=lambda tagged: _READERS[tagged["type"]](tagged["value"]))


def _tagged(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    name = type(value).__name__
    if name not in _READERS:
        raise TypeError(name)
    return {"type": name, "value": _tagged(_content(value))}


def _content(value: Any) -> Any:
    match value:
        case dict():
            return [list(pair) for pair in value.items()]
        case tuple() | set() | frozenset():
            return list(value)
        case bytes():
            return base64.b64encode(value).decode()
        case np.ndarray():
            return [value.tolist(), value.dtype.str]
        case pd.Interval():
            return [value.left, value.right, value.closed]
        case pd.Period():
            return [str(value), value.freqstr]
        case datetime.timedelta() if not isinstance(value, pd.Timedelta):
            return [value.days, value.seconds, value.microseconds]
    return str(value)
