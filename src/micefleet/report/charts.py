"""The geometry of small charts. The template draws them, so that all text passes through its escaping."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

#: Of the plotting area.
WIDTH, HEIGHT = 270, 90
#: A position, and its text.
Tick = tuple[int, str]


@dataclass(frozen=True)
class Chart:
    title: str
    across: list[Tick]
    up: list[Tick]
    #: SVG path data.
    paths: list[str] = field(default_factory=list)
    #: Where the sweeps that the verdict rests on begin.
    shaded: int = WIDTH


def round_step(span: float, count: int) -> float:
    """The least of 1, 2 or 5 times a power of ten that covers a span in at most `count` steps."""
    power = 10.0 ** math.floor(math.log10(span / count))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * count >= span)


def round_values(low: float, high: float, count: int) -> tuple[np.ndarray, float]:
    step = round_step(high - low, count)
    return np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step, step


def number(value: float, step: float) -> str:
    """With the digits that tell it from a value `step` away."""
    if not value:
        return "0"
    if step >= 1e-4 and abs(value) < 1e6:
        return f"{value:,.{max(0, -math.floor(math.log10(step) + 1e-9))}f}"
    return f"{value:.{min(max(math.floor(math.log10(abs(value) / step)), 0), 5) + 1}g}"


def _path(xs: np.ndarray, ys: np.ndarray) -> str:
    known = np.isfinite(ys)
    return "M" + " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs[known], ys[known], strict=True))


def lines(
    title: str, sweeps: np.ndarray, chains: np.ndarray, judged: int, spell: Callable[[float, float], str]
) -> Chart:
    """`chains` has shape (chains, sweeps)."""
    low, high = np.nanmin(chains), np.nanmax(chains)
    room = max((high - low) / 10, abs(high) * 1e-7) if high > low else abs(high) / 10 or 1
    low, high = low - room, high + room

    def across(sweep: np.ndarray | int) -> np.ndarray:
        return np.asarray((sweep - 1) / (sweeps[-1] - 1) * WIDTH)

    def up(values: np.ndarray) -> np.ndarray:
        return (high - values) / (high - low) * HEIGHT

    values, step = round_values(low, high, 5)
    marked = np.unique([1, *round_values(1, sweeps[-1], 5)[0].astype(int)])
    return Chart(
        title,
        [(int(across(sweep)), str(sweep)) for sweep in marked],
        [(round(float(up(value))), spell(value, step)) for value in values],
        [_path(across(sweeps), up(chain)) for chain in chains if np.isfinite(chain).any()],
        int(across(judged)),
    )


def histogram(title: str, shares: Sequence[np.ndarray], marks: Sequence[tuple[float, str]]) -> Chart:
    """An outline for each series of equal bins. `marks` stand at shares of the width."""
    top = 1.05 * max(each.max() for each in shares) or 1
    xs = np.linspace(0, WIDTH, len(shares[0]) + 1).repeat(2)
    values, step = round_values(0, 100 * top, 4)
    return Chart(
        title,
        [(round(place * WIDTH), text) for place, text in marks],
        [(round(HEIGHT * (1 - value / 100 / top)), f"{number(value, step)}%") for value in values],
        [_path(xs, HEIGHT * (1 - np.pad(each.repeat(2), 1) / top)) for each in shares],
    )
