"""The contract that a night's input must meet. Messages go into alerts, so they hold no value or level."""

from pyarrow import types

from micefleet.errors import InputError, listed
from micefleet.schema import Schema
from micefleet.settings import Settings
from micefleet.settings.job import Contract, Job
from micefleet.tables.arrays import plain_type
from micefleet.tables.stripes import saved_layout

_TYPES = {
    "number": (types.is_integer, types.is_floating, types.is_decimal),
    "text": (types.is_string, types.is_large_string, types.is_string_view),
    "boolean": (types.is_boolean,),
    "datetime": (types.is_temporal,),
}


class ContractBroken(InputError):
    pass


def column_types(schema: Schema) -> dict[str, str]:
    """The type of each column that has a value. Unlike its kind, it does not vary with a night's values."""
    found = {}
    for field in saved_layout(schema.original["types"]):
        if field.name in schema and schema[field.name].missing < schema.rows:
            fitting = (
                name for name, tests in _TYPES.items() if any(test(plain_type(field.type)) for test in tests)
            )
            found[field.name] = next(fitting, "other")
    return found


def check_input(job: Job, schema: Schema) -> None:
    wanted = {name: kind for name, kind in job.contract.columns.items() if name not in job.dropped}
    check_contract(job.contract.model_copy(update={"columns": wanted}), schema)
    _check_levels(job, schema)
    for name in job.checks.unique_key.columns:
        schema[name]


def check_contract(contract: Contract, schema: Schema) -> None:
    breaches = []
    if schema.rows < contract.min_rows:
        breaches.append(f"it has {schema.rows:,} rows, fewer than min_rows ({contract.min_rows:,})")
    lacking = [name for name in contract.columns if name not in schema]
    new = [column.name for column in schema.columns if column.name not in contract.columns]
    if lacking:
        breaches.append(f"it lacks {listed(map(repr, lacking))}")
    # With no name in common the header is probably lost, and the new "names" are someone's row.
    if new and len(lacking) < len(contract.columns) and not contract.allow_new_columns:
        breaches.append(f"it has the unlisted {listed(map(repr, new))}")
    found = column_types(schema)
    if changed := [
        f"{name!r} is {found[name]} and not {wanted}"
        for name, wanted in contract.columns.items()
        if wanted != "any" and found.get(name, wanted) != wanted
    ]:
        breaches.append(listed(changed))
    if breaches:
        raise ContractBroken(
            f"The input breaks the contract: {'; '.join(breaches)}; fix the input or the contract."
        )


def _check_levels(settings: Settings, schema: Schema) -> None:
    """Reading refuses an undeclared level when fitting, but lets it through when applying earlier models."""
    for column in schema.modelled:
        declared = settings.column(column.name).levels
        if declared and len(column.levels) > len(declared):
            raise ContractBroken(
                f"Column {column.name!r} has a value that is not among its declared levels; "
                "fix the input, or declare it."
            )
