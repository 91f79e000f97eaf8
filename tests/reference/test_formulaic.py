import pickle

import formulaic
import numpy as np
import pytest

from micefleet.design.terms import code_terms, other_columns
from micefleet.grammar import parse_formula
from tests.completed import margins_of, mixed_table, schema_of, working

TABLE = mixed_table()

RIGHT_SIDES = [
    *(".", ". - x - g", ". + x:g", "g:h", "h:g + x", "x:g", "g:x + z", "g*h*x", "x + g:h + h", "g/x"),
    *("0 + g + h", "g:h + x - 1", "0 + x:g", "x - 1 + 1", "-1 + x", "(x + z)/g", "x*g - x", "z:x + x:z"),
    *("(x + z + g)**2", "(x + g + h + pain)**3", "(x + z + g)^2", "(x + z):(g + h)", "g:h:x", "x:x"),
    *("g:h:C(k) + g", "g:h:pain", "g:h + h:pain + g:pain", "flag + flag:x", "C(flag) + C(k) + C(g)"),
    *('C(g, Treatment("b"))', "C(g,contr.treatment(base='c')):x + x", "C(g, Treatment(reference='b'))*h"),
    *("C(g, levels=['c', 'a', 'b'])", "C(x > 3)", "C(k, Treatment(2))"),
    *("I(x**2) + I(x*z+1.0) + log(x) + np.log( x+1 )", "I(1e3*x) + I(-x**2) + I((x+z)*2) + I(x - -2)"),
    *("I(x > 3)", 'I(g=="a")', "I((x > 3) & (z < 0))", "I(pain >= 'mild')", "np.sqrt(x) + exp(z)"),
    *("`odd name` + log(`odd name`) + `odd name`:x", "np.maximum(x - 3, 0) + np.where(flag, x, z)"),
    *("scale(x) + center(z)", "I(center(x)**2)", "center(log(x)):g", "scale(k)"),
    *(
        "poly(x, 3)",
        "poly(z)",
        "poly(x, degree=2):h",
        "poly(x, 2, raw=True)",
        "poly(log(x), 2)",
        "poly(k, 2)",
        "cr(k, df=3)",
    ),
    *("bs(x)", "bs(x, df=6)", "bs(z, df=4, degree=2):g", "bs(x, knots=[3, 5], degree=1)"),
    *("bs(z, knots=[0], lower_bound=-9, upper_bound=9)", "cr(x, df=4)", "cr(x, knots=[3, 5])"),
    *("cr(z, df=3, constraints='center')", "cr(x, df=3, lower_bound=2, upper_bound=7)"),
]


@pytest.mark.parametrize("right", RIGHT_SIDES)
def test_names_order_and_values_match_formulaic(right):
    expected = formulaic.model_matrix(f"y ~ {right}", TABLE).rhs
    schema = schema_of(TABLE)
    products = parse_formula(f"y ~ {right}").predictor.expand(other_columns(schema, ["y"]))
    terms = pickle.loads(pickle.dumps(code_terms(products, schema, margins_of(TABLE))))

    names = [name for term in terms for name in term.names]
    assert ["Intercept"] * (() in products) + names == list(expected.columns)
    values = np.concatenate([term.evaluate(working(TABLE)) for term in terms])
    np.testing.assert_allclose(values.T, expected[names].to_numpy(float), atol=1e-10)
