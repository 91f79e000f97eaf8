import dataclasses

import numpy as np
import pytest

from micefleet.design.terms import code_terms, other_columns
from micefleet.errors import InputError
from micefleet.grammar import parse_predictor
from tests.completed import margins_of, mixed_table, schema_of, working

TABLE = mixed_table().assign(patient="p")


def bound(text, table=TABLE, margins=None):
    schema = schema_of(table)
    products = parse_predictor(text).expand(other_columns(schema, ["y"]))
    return code_terms([(), *filter(None, products)], schema, margins or margins_of(table))


def test_a_dot_leaves_out_the_outcome_and_ids():
    terms = bound(". + log(x) + x:g")
    assert [term.label for term in terms if term.plain] == list(TABLE.columns[:-2])
    assert [(term.label, term.columns) for term in terms[-2:]] == [("log(x)", ("x",)), ("x:g", ("x", "g"))]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["g:x", "bs(x, df=5)", "cr(x, df=4)", "poly(x, 3)", "scale(x)", "C(k)"])
def test_each_row_stands_alone_and_a_gap_gives_nan(text):
    (term,), values = bound(text), working(TABLE)
    whole = term.evaluate(values)
    part = {name: column[5:8].copy() for name, column in values.items()}
    part[term.columns[0]][2] = np.nan
    np.testing.assert_array_equal(term.evaluate(part)[:, :2], whole[:, 5:7])
    assert np.isnan(term.evaluate(part)[:, 2]).all()
    assert term.evaluate({name: column[:0] for name, column in values.items()}).shape == (len(term.names), 0)


@pytest.mark.parametrize("text", ["bs(x, df=5)", "cr(x, df=4, constraints='center')"])
def test_splines_follow_their_tangent_beyond_the_observed_range(text):
    (term,) = bound(text)
    for edge, outward in [(TABLE.x.min(), -1), (TABLE.x.max(), 1)]:
        inside, at, far = term.evaluate({"x": edge + outward * np.array([-1e-6, 0, 50])}).T
        np.testing.assert_allclose((far - at) / 50, (at - inside) / 1e-6, atol=1e-4)


def test_polynomials_from_a_summary_of_a_large_column_are_nearly_orthonormal():
    table = mixed_table(50_000)[["z"]] + 1e9
    margin = margins_of(table)["z"]
    (term,) = bound("poly(z, 2)", table, {"z": dataclasses.replace(margin, support=margin.support[::100])})
    basis = term.evaluate(working(table))
    np.testing.assert_allclose(basis @ basis.T, np.eye(2), atol=0.1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("patient", "carried through"),
        ("log(g)", "holds labels"),
        ("I(2)", "uses no column"),
        ("C(x)", "distinct values"),
        ("C(g, Treatment('q'))", "no level 'q'"),
        ("C(g, levels=['a', 'b'])", "each level that occurs"),
        ("bs(k, df=9)", "do not rise"),
        ("bs(x, df=10000000)", "df must be"),
        ("bs(x + z, df=4)", "one column"),
        ("bs(log(z))", "no finite number"),
        ("cr(x)", "needs df or knots"),
        ("poly(k, 3)", "too few distinct"),
        ("log(bs(x))", "whole term"),
        ("bs(x, df=99):bs(z, df=99):g", "over 10,000 columns"),
    ],
)
def test_faults_are_found_when_binding(text, cause):
    with pytest.raises(InputError, match=cause):
        bound(text)
