import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from micefleet.errors import InputError
from micefleet.grammar import parse_expression, parse_formula, parse_predictor, quote


@pytest.mark.parametrize(
    "text",
    [
        *("__import__('os')", "open('f')", "x.__class__()", "(x).real", "x[0]", "lambda: 1", "f'{x}'"),
        *("[a for a in b]", "x if y else z", "x; y", "x = 1", "log(*x)", "log(**x)", "log(x)(y)", "x @ y"),
        *("", "x +", "(x", "'open", "`open", "x y", "log()", "log(x, y)", "log(x=1)", "[1, 2]", "x in [y]"),
        *("1e999", "9" * 5000, "x\0", "bs(x, df=4)", "x > 1 & y < 2", "0 < (0 < x < 1) < 1"),
    ],
)
def test_expressions_outside_the_grammar_are_refused(text):
    with pytest.raises(InputError, match="Cannot read"):
        parse_expression(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x + z", "needs an outcome"),
        ("y ~", "needs an outcome"),
        ("y + w ~ x", "one outcome"),
        ("y ~ x ~ z", "'~' is out of place"),
        ("y ~ blood pressure", "backticks"),
        ("y ~ x * (z | site)", "out of place"),
        ("y ~ x**2", r"I\(x \*\* 2\)"),
        ("y ~ I(x^2)", r"powers with \*\*"),
        ("y ~ lgo(x)", "did you mean 'log'"),
        ("y ~ log(x", "ends too early"),
        ("y ~ bs(x, 3, df=4)", "at most once"),
        ("y ~ bs(x, spam=4)", "bs takes"),
        ("y ~ eval('1')", "no function 'eval'"),
    ],
)
def test_a_bad_formula_names_its_fault(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_formula(text)


@pytest.mark.parametrize(
    "text",
    [
        "x + " * 6000 + "x",
        "(" * 5000 + "x" + ")" * 5000,
        "I(" + "-" * 9000 + "x)",
        "I(" + "x+" * 9000 + "x)",
        "*".join(f"x{at}" for at in range(40)),
        "(" + "+".join(f"x{at}" for at in range(500)) + ")**6",
        "(a + b)**999999",
    ],
    ids=range(7),
)
def test_size_depth_and_expansion_are_limited(text):
    with pytest.raises(InputError):
        parse_predictor(text)


@pytest.mark.parametrize(
    "name", ["class", "Solar.R", "\u00b5g", "体重", "and", "a ~ b", "2nd", "it's", "None"]
)
def test_any_column_name_survives(name):
    assert parse_expression(f"log({quote(name)}) + 1").columns == (name,)
    assert parse_formula(f"{quote(name)} ~ x").outcome == name


def test_a_dot_stands_for_thousands_of_columns():
    others = [f"x{at}" for at in range(5000)]
    assert len(parse_predictor(". - x7").expand(others)) == 5000


PIECES = ["x", "y", "`a b`", "1", "0", "2.5", "'a'", "log", "C", "in", "not", "**", *"+-*/:()[],~.<=&` "]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_any_text_parses_or_is_an_input_error(text):
    for parse in (parse_expression, parse_predictor, parse_formula):
        with contextlib.suppress(InputError):
            assert parse(text)
