"""Plans made straight from working values."""

from micefleet.planning.footprint import cut
from micefleet.planning.margins import merge_sketches, sketch
from micefleet.planning.planner import make_plan
from micefleet.planning.rows import ObservedRows
from micefleet.sampler.identities import with_keys
from micefleet.settings import Settings


def plan_of(schema, values, every_column=False, **given):
    settings = Settings(**given)
    sketches = {name: sketch(schema[name], cells, None, 4096) for name, cells in values.items()}
    rows = ObservedRows(
        cut(schema, settings), lambda: [values], lambda stripe, ids: with_keys(schema, ids, stripe, None), map
    )
    return make_plan(schema, merge_sketches([sketches]), settings, rows, every_column)
