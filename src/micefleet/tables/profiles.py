"""From a source to its schema, with every refusal that the table's content can cause."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from pyarrow import types

from micefleet.errors import InputError, private, suggestion
from micefleet.notes import Note
from micefleet.schema import Column, Original, Schema, Spellings
from micefleet.settings import ColumnSettings, Settings
from micefleet.tables import arrays, kinds, values
from micefleet.tables.dropping import without_dropped
from micefleet.tables.parquet import without_dtypes
from micefleet.tables.source import Part, Source, Spelled
from micefleet.tables.tally import Tally, tally_column
from micefleet.tasks import Mapper

Options = Mapping[str, ColumnSettings]

_UNTRAINED = Note("untrained", "the run was not trained on it")
_MIXED = Note("mixed_types", "it holds nested values or values of several types")


def profile(source: Source, settings: Settings, mapper: Mapper) -> Schema:
    """Each column's kind, levels and gaps, from one pass over all rows."""
    names = _names(source)
    for name in settings.columns:
        if name not in names:
            raise InputError(
                f"The settings name a column {name!r} that the table lacks; {suggestion(name, names)}"
            )
    names = _names(source := without_dropped(source, settings))
    options = {name: settings.column(name) for name in names}
    for noted in source.original.get("pandas_metadata", {}).get("columns", ()):
        # In Parquet, only pandas' note tells an ordered category of numbers from plain numbers.
        name, ordered = noted.get("field_name"), (noted.get("metadata") or {}).get("ordered")
        if (
            ordered
            and name in options
            and not options[name].kind
            and _family(source.layout.field(name).type) == "numbers"
        ):
            options[name] = options[name].model_copy(update={"kind": "ordinal"})
    spelled, tallies, unspelled = _read(source, settings, options, {}, mapper)
    layout, spellings = spelled.layout, dict(spelled.spellings)
    forms = source.original.get("frame", {}).get("forms", {})

    def infer(name: str) -> Column:
        arrow_type, tally, form = layout.field(name).type, tallies[name], forms.get(name, {})
        declared = options[name].kind or options[name].levels or types.is_dictionary(arrow_type)
        if not declared and (stray := form.get("stray") or kinds.first_word_among_numbers(tally)):
            raise kinds.stray_word(name, stray[1], source.locate(stray[0]))
        if form.get("tagged"):
            return _mixed_objects(name, source.rows - tally.observed, options[name])
        return kinds.infer_column(
            name, arrow_type, tally, options[name], source.rows, name in source.chosen_orders
        )

    columns = {name: infer(name) for name in names}
    if coded := [name for name in names if kinds.holds_codes(columns[name], tallies[name], options[name])]:
        nominal = {name: options[name].model_copy(update={"kind": "nominal"}) for name in coded}
        for name, tally in _tally(source, layout, spellings, nominal, mapper).items():
            if tally.labels is None:
                columns[name] = kinds.carried(columns[name], layout.field(name).type, kinds.IDENTIFIER)
            else:
                columns[name] = kinds.with_levels(columns[name], "nominal", sorted(tally.labels))
    for name, tally in unspelled.items():
        if not columns[name].modelled:
            # What is only carried comes back as it was given.
            given, column = (
                source.layout.field(name),
                replace(columns[name], missing=source.rows - tally.observed),
            )
            columns[name] = kinds.carried(column, given.type, column.notes[0])
            layout = layout.set(layout.get_field_index(name), given)
            del spellings[name]
    return _schema(source, Spelled(layout, spellings, spelled.notes), list(columns.values()), settings)


def conform(source: Source, schema: Schema, settings: Settings, mapper: Mapper) -> Schema:
    """The schema of a new table, with the kinds, scales and level codes of the trained `schema`."""
    names = _names(source := without_dropped(source, settings))
    for column in schema.modelled:
        if column.name not in names:
            raise InputError(
                f"The new table lacks the column {column.name!r}, which the run was trained on; add it."
            )
    options = {name: _as_trained(schema, name, settings.column(name)) for name in names}
    trained_types = arrays.schema_from_text(schema.original["types"])
    known = dict(schema.original.get("spellings", {}))
    for column in schema.modelled:
        if _family(trained_types.field(column.name).type) == "text":
            known[column.name] = {**known.get(column.name, {}), "type": "text", "levels": column.levels}
        else:
            known.setdefault(column.name, {"type": "fraction"})
    spelled, tallies, _ = _read(
        source, settings.model_copy(update={"columns": options}), options, known, mapper
    )
    columns, retyped = [], {}
    for name in names:
        arrow_type, tally = spelled.layout.field(name).type, tallies[name]
        missing = source.rows - tally.observed
        if options[name].kind == "id":
            reason = schema[name].notes[0] if name in schema and schema[name].reason else _UNTRAINED
            columns.append(kinds.carried(Column(name, "id", "", missing), arrow_type, reason))
            continue
        trained, trained_type = (
            replace(schema[name], missing=missing, notes=()),
            trained_types.field(name).type,
        )
        own = values.label_type(arrow_type, options[name])
        # A column of gaps keeps a type that could be its own, so that dtypes do not depend on the batch.
        telling = tally.observed or own == trained_type or (types.is_floating(own) and not source.spell)
        if _family(own) == _family(trained_type) and telling:
            columns.append(_conformed(trained, own, tally))
            # Imputed values must fit too: fractions in a column of integers, or levels past its range.
            if not _holds(own, arrays.plain_type(trained_type), trained):
                inexact = columns[-1].dtype == "float64" and not types.is_decimal(own)
                retyped[name] = pa.float64() if inexact else _wider(own, trained_type)
        elif not tally.observed:
            columns.append(trained)
            retyped[name] = trained_type
        else:
            raise InputError(
                f"Column {name!r} holds {_family(own)} in the new table, but the run was trained on "
                f"{_family(trained_type)}; convert the column."
            )
    return _schema(source, spelled, columns, settings, retyped)


def _names(source: Source) -> list[str]:
    return [name for name in source.layout.names if name not in source.index]


def _mixed_objects(name: str, missing: int, options: ColumnSettings) -> Column:
    if options.kind not in (None, "id"):
        raise InputError(
            f"Column {name!r} mixes several types, so it cannot be {options.kind}; give it one type."
        )
    return Column(name, "id", "", missing, notes=(_MIXED,))


def _read(
    source: Source, settings: Settings, options: Options, trained: Spellings, mapper: Mapper
) -> tuple[Spelled, dict[str, Tally], dict[str, Tally]]:
    """How the columns are read, and their tallies. Last, those of respelled columns as they were given."""
    spelled = source.spell(source, settings, trained) if source.spell else _with_gap_codes(source, settings)
    tallies, unspelled = _tally(source, spelled.layout, spelled.spellings, options, mapper), {}
    if not source.spell and any(_family(field.type) == "text" for field in source.layout):
        from micefleet.tables import held_text

        held = held_text.respell(source, tallies, settings, trained, mapper)
        spelled = replace(held, spellings={**spelled.spellings, **held.spellings})
        if unspelled := {name: tallies[name] for name in held.spellings}:
            changed = {name: options[name] for name in unspelled}
            tallies |= _tally(source, spelled.layout, spelled.spellings, changed, mapper)
    for name, tally in tallies.items():
        if tally.undeclared:
            row, label = tally.undeclared
            raise InputError(
                f"Column {name!r} has {private(repr(label))} in {source.locate(row)}, which is not among its "
                "declared levels; correct it, or add it to the column's levels, merge or missing_codes."
            )
    return spelled, tallies, unspelled


def _with_gap_codes(source: Source, settings: Settings) -> Spelled:
    """A table that has types, less `read.missing_codes` in its columns of numbers and times."""
    gaps = [values.as_label(code, pa.string()) for code in settings.read.missing_codes]
    coded = [
        n for n in _names(source) if gaps and arrays.stored_dtype(source.layout.field(n).type) is not None
    ]
    return Spelled(source.layout, {name: {"type": "own", "gaps": gaps} for name in coded})


def _tally(
    source: Source, layout: pa.Schema, spellings: Spellings, options: Options, mapper: Mapper
) -> dict[str, Tally]:
    totals = {name: Tally() for name in options}
    for tallies in mapper(partial(_tally_part, layout, spellings, options), source.parts()):
        for name, tally in tallies.items():
            if tally.infinite and options[name].kind != "id":
                row, value = tally.infinite
                fault = "an infinite value" if np.isinf(value) else "a value too large to compute with"
                raise InputError(
                    f"Column {name!r} has {fault} ({private(value)}) in {source.locate(row)}; "
                    "replace it with a number or a gap, or list it in the column's missing_codes."
                )
            totals[name].add(tally)
    return totals


def _tally_part(layout: pa.Schema, spellings: Spellings, options: Options, part: Part) -> dict[str, Tally]:
    table = part.read(layout, spellings, again=True)
    return {name: tally_column(name, table[name], each, part.start) for name, each in options.items()}


def _schema(
    source: Source,
    spelled: Spelled,
    columns: list[Column],
    settings: Settings,
    retyped: Mapping[str, pa.DataType] | None = None,
) -> Schema:
    layout, spellings = spelled.layout, spelled.spellings
    given = dict(zip(source.layout.names, source.layout.types, strict=True))
    returned = dict(zip(layout.names, layout.types, strict=True)) | dict(retyped or {})
    relabelled, gappy = [], []
    for column in columns:
        name, options = column.name, settings.column(column.name)
        if column.modelled:
            returned[name] = _returned_type(column, returned[name], options, from_text=bool(source.spell))
        elif source.spell:
            returned[name] = arrays.plain_type(returned[name])
        if options.merge or name in spellings:
            relabelled.append(name)
        if column.missing and (not column.modelled or options.only_where or options.derive):
            gappy.append(name)
    original: Original = {
        **source.original,
        "layout": arrays.schema_to_text(layout),
        "types": arrays.schema_to_text(pa.schema(returned.items())),
        "gappy": gappy,
    }
    if spellings:
        original["spellings"] = spellings
    if "pandas_metadata" in original:
        changed = {name for name in given if returned[name] != given[name]}
        original["pandas_metadata"] = without_dtypes(original["pandas_metadata"], changed)
    if "frame" in original:
        forms = dict(original["frame"]["forms"])
        for name in given:
            if returned[name] != given[name]:
                forms[name] = {"dtype": "native"}
            elif name in relabelled:
                forms[name] = {**forms[name], "relabelled": True}
        for column in columns:
            if forms[column.name].get("ordered") is False and column.reason and column.missing < source.rows:
                # The list of a carried column's labels would put people's names in the metadata.
                forms[column.name] = {"dtype": "category", "ordered": False}
        original["frame"] = {**original["frame"], "forms": forms}
    noted = (
        replace(c, notes=(*c.notes, *spelled.notes.get(c.name, ()))) if c.modelled else c for c in columns
    )
    return Schema(tuple(noted), source.rows, original, source.notes)


def _returned_type(
    column: Column, arrow_type: pa.DataType, options: ColumnSettings, from_text: bool
) -> pa.DataType:
    """The type in completed tables: the input's, unless that cannot hold the column's values."""
    if not column.categorical:
        plain = arrays.plain_type(arrow_type)
        return (
            plain if arrays.stored_dtype(plain) is not None else pa.from_numpy_dtype(np.dtype(column.dtype))
        )
    labels = values.label_type(arrow_type, options)
    if types.is_null(labels):
        labels = pa.array(column.levels).type
    if types.is_dictionary(arrow_type) and not from_text:
        return pa.dictionary(arrow_type.index_type, labels, arrow_type.ordered)
    if from_text and options.levels and arrays.is_text(labels):
        return pa.dictionary(pa.int32(), labels, column.kind == "ordinal")
    return labels


def _as_trained(schema: Schema, name: str, options: ColumnSettings) -> ColumnSettings:
    """The settings that make a new table's column be read as the training column was."""
    kind = schema[name].kind if name in schema else "id"
    return options.model_copy(update={"kind": kind})


def _family(arrow_type: pa.DataType) -> str:
    plain = arrays.plain_type(arrow_type)
    if (dtype := arrays.stored_dtype(plain)) is None:
        return "text" if arrays.is_text(plain) else f"{plain} values"
    if dtype.kind == "M":
        return "zoned times" if getattr(plain, "tz", None) else "dates or times"
    return "durations" if dtype.kind == "m" else "numbers"


def _holds(own: pa.DataType, trained_type: pa.DataType, trained: Column) -> bool:
    """Whether a column of type `own` has room for whatever the trained models draw."""
    if own == trained_type or arrays.is_text(own):
        return True
    if types.is_integer(own):
        whole = (
            all(level == int(level) for level in trained.levels) if trained.categorical else trained.step == 1
        )
        return whole and own == pa.int64()
    return not types.is_decimal(own) and not (
        types.is_date(own) and trained.step * trained.unit < arrays.SECONDS_PER_DAY
    )


def _wider(own: pa.DataType, trained_type: pa.DataType) -> pa.DataType:
    plain = arrays.plain_type(trained_type)
    if types.is_decimal(own):
        # Observed cells stay exact, so the scale is at least their own.
        whole, scale = own.precision - own.scale, own.scale
        if types.is_decimal(plain):
            whole, scale = max(whole, plain.precision - plain.scale), max(scale, plain.scale)
        return (
            pa.decimal128(whole + scale, scale)
            if whole + scale <= 38
            else pa.decimal256(whole + scale, scale)
        )
    return pa.int64() if types.is_integer(own) and types.is_integer(plain) else plain


def _conformed(trained: Column, own: pa.DataType, tally: Tally) -> Column:
    if trained.categorical:
        if tally.labels is None:
            raise kinds.too_many_levels(trained.name)
        unseen = sorted(tally.labels.keys() - set(trained.levels))
        return kinds.with_levels(trained, trained.kind, [*trained.levels, *unseen])
    dtype, before = arrays.stored_dtype(own), np.dtype(trained.dtype)
    assert dtype is not None
    if dtype == before:
        return trained
    if dtype.kind in "mM":
        column = replace(trained, dtype=np.promote_types(dtype, before).name)
        step = max(
            trained.step * trained.unit, replace(trained, dtype=dtype.name).unit * (not types.is_date(own))
        )
        return replace(column, step=round(step / column.unit))
    if dtype.kind in "iu" and trained.step == 1:
        return replace(trained, dtype=np.promote_types(dtype, np.int64).name)
    return replace(trained, dtype="float64" if dtype.kind in "iu" else dtype.name)
