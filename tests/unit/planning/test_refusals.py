"""Bad settings get one sentence that names the cause, and leave nothing behind."""

import numpy as np
import pytest

import micefleet
from tests.tables import hide, linear_table

TABLE = hide(linear_table(200), columns=["y", "z"]).assign(
    colour=np.resize(["red", "green", "blue", None], 200),
    ref=[f"case-{number}" for number in range(200)],
    change=np.resize([-1, 0, 3, np.nan], 200),
)


def column(name, **keys):
    return {"columns": {name: keys}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sweps": 3}, "no setting 'sweps'; did you mean 'sweeps'"),
        ({"m": 0}, "m: .*greater than or equal to 1"),
        ({"m": 10**6}, "m: .*1000"),
        ({"sweeps": 10**6}, "sweeps: .*10000"),
        ({"sweeps": "many"}, "sweeps"),
        ({"methods": {"continuous": "logreg"}}, "logreg does not suit continuous"),
        ({"methods": {"continuous": "pnm"}}, "no method 'pnm'; did you mean 'pmm'"),
        ({"methods": {"continuous": "os.system"}}, "no method 'os.system'"),
        ({"visit_order": ["yy"]}, "no column 'yy'"),
        ({"visit_order": ["y", "y"]}, "twice"),
        ({"fit_where": "z > 0"}, "'z' has gaps"),
        ({"fit_where": "x + 1"}, "true or false"),
        ({"fit_where": "x > 99"}, "no observed value"),
        ({"analysis": {"formula": "colour ~ x * z"}}, "'colour' is nominal"),
        ({"analysis": {"formula": "log(y) ~ x * z"}}, "must be a column"),
        (column("why"), "column 'why' that the table lacks"),
        (column("y", metod="norm"), "no setting 'metod'"),
        (column("colour", method="logreg"), "'colour' is nominal with 3 levels.*use polyreg"),
        (column("colour", bounds=[0, 1]), "'colour'.*bounds need numbers"),
        (column("colour", delta=1), "'colour' is nominal"),
        (column("ref", kind="id", method="pmm"), "'ref' is carried through"),
        (column("change", kind="count", method="poisson"), "'change'.*negative"),
        (column("y", bounds=[2, 1]), "lower bound 2 is above"),
        (column("y", bounds=["y - 1", None]), "column itself"),
        (column("y", otherwise=0), "no only_where"),
        (column("y", derive="x + 1", method="norm"), "'y' is derived"),
        (column("y", derive="__import__('os').getcwd()"), "Cannot read"),
        (column("y", predictors=["y"]), "from itself"),
        (column("y", predictors=["ref"]), "'ref' is carried through"),
        (column("y", exclude=["w"]), "no column 'w'"),
        (column("y", reimpute="y == y"), "'y' has no observed value"),
        ({"columns": {"y": {"derive": "z + 1"}, "z": {"derive": "y - 1"}}}, "break the cycle"),
        ({"columns": {"y": {"only_where": "z > 0"}, "z": {"predictors": ["y"]}}}, "'y', which depends on it"),
    ],
    ids=str,
)
def test_refusal(tmp_path, settings, message):
    with pytest.raises(micefleet.InputError, match=message) as refusal:
        micefleet.impute(TABLE, tmp_path / "out", **settings)
    assert "\n" not in str(refusal.value)
    assert not (tmp_path / "out").exists()
