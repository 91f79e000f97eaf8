"""An interaction, seen from the side of one of its columns.

If y rests on z times x, then in z's model the slope of y bends with x, and so does the spread. That follows
from the first model, and each part of it alone is often too faint for a test to find.
"""

from collections.abc import Iterator
from itertools import permutations

from micefleet.planning.shapes import labels
from micefleet.planning.shapes.labels import Part, Shape, Shapes

# A model with more terms than this is no simple statement of how its column arises.
_MOST_TERMS = 3


def mirrored(shapes: Shapes) -> Iterator[tuple[str, set[Shape]]]:
    """Each column of a plain model's products, with the shapes that its own model so needs."""
    for outcome, own in shapes.items():
        products = [shape for shape in own if len(shape) == 2 and not any(part.kind for part in shape)]
        if len(own) > _MOST_TERMS or len(products) < len(own):
            continue
        for shape in sorted(products):
            for column, other in permutations(shape):
                if len(shapes.get(str(column.column), ())) <= 2 * _MOST_TERMS:
                    slope, bend = Part("", outcome), Part("square", other.column)
                    yield (
                        str(column.column),
                        {labels.product(slope, other), (bend,), labels.product(slope, bend), labels.UNEVEN},
                    )
