"""Small synthetic tables, for the demo, the docs and the tests."""

import numpy as np
import pandas as pd

PAIN_LEVELS = ("none", "mild", "moderate", "severe")
CLINICS = ("east", "north", "south")
FORMULA = "sbp ~ age + bmi + smoker + pain"
#: The coefficients of `FORMULA` from which the table is drawn.
TRUTH = {
    "Intercept": 85.0,
    "age": 0.5,
    "bmi": 0.6,
    "smoker[T.yes]": 4.0,
    "pain[T.mild]": 2.0,
    "pain[T.moderate]": 5.0,
    "pain[T.severe]": 9.0,
}


def clinic_table(rows: int = 2_000, seed: int = 0) -> pd.DataFrame:
    """One visit for each of `rows` invented patients.

    `patient`, `clinic` and `age` are complete. `smoker`, `bmi`, `pain` (an ordered rating) and `sbp`
    (systolic blood pressure) have gaps, at random given age and clinic.

    Examples
    --------
    >>> list(clinic_table(100))
    ['patient', 'clinic', 'age', 'smoker', 'bmi', 'pain', 'sbp']
    """
    random = np.random.default_rng(seed)
    clinic = random.integers(len(CLINICS), size=rows)
    age = random.integers(18, 91, size=rows)
    decades = (age - 54) / 10
    smoker = random.logistic(size=rows) < -0.9 - 0.2 * decades
    bmi = np.round(27 + 0.5 * decades - smoker + random.normal(0, 3.5, rows), 1)
    burden = 0.3 * decades + 0.1 * (bmi - 27) + 0.5 * smoker + random.logistic(size=rows)
    pain = np.searchsorted([-0.8, 0.6, 1.9], burden)
    design = np.column_stack([np.ones(rows), age, bmi, smoker, pain[:, None] == [1, 2, 3]])
    sbp = np.round(design @ list(TRUTH.values()) + random.normal(0, 9, rows), 1)

    table = pd.DataFrame(
        {
            "patient": [f"P{number:07d}" for number in range(1, rows + 1)],
            "clinic": pd.Categorical.from_codes(clinic, CLINICS),
            "age": age,
            "smoker": pd.Categorical.from_codes(smoker.astype(int), ["no", "yes"]),
            "bmi": bmi,
            "pain": pd.Categorical.from_codes(pain, PAIN_LEVELS, ordered=True),
            "sbp": sbp,
        }
    )
    log_odds_of_gap = {
        "smoker": -2.4 + 0.5 * (clinic == 0),
        "bmi": -1.6 - 0.25 * decades,
        "pain": -1.3 + 0.3 * decades,
        "sbp": -1.9 - 0.3 * decades + 0.4 * (clinic == 2),
    }
    for name, log_odds in log_odds_of_gap.items():
        table[name] = table[name].mask(random.logistic(size=rows) < log_odds)
    return table


def payroll_table(rows: int = 5_000, seed: int = 0) -> pd.DataFrame:
    """Invented staff. `pay` peaks in middle age, `bonus` is often zero, and `income` is their sum.

    All but `age` have gaps, completely at random.
    """
    random = np.random.default_rng(seed)
    age = random.integers(18, 71, size=rows)
    pay = np.round(random.normal(4_000 - 2 * (age - 48) ** 2, 400))
    bonus = np.round(random.gamma(2, 200, rows) * (random.random(rows) < 0.4))
    table = pd.DataFrame({"age": age, "pay": pay, "bonus": bonus, "income": pay + bonus})
    return table.mask(random.random(table.shape) < [0, 0.2, 0.2, 0.2])
