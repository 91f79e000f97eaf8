"""Result tables as plain JSON."""

import math
from typing import Any

lazy import pandas as pd


def to_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """A dict for each row, with any named index first. Gaps and infinities become None."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    return [_plain(row) for row in frame.astype(object).where(frame.notna(), None).to_dict("records")]


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
