import dataclasses
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

import micefleet
from benchmarks.convergence import well_mixed
from micefleet.demo import clinic_table
from micefleet.diagnostics.findings import diagnose
from micefleet.locations import Location
from micefleet.report import sections
from micefleet.run.evidence_reader import gather
from micefleet.run.stored_run import StoredRun
from micefleet.sampler.log import AuditLog

NAME = '"><script>document.title="hacked"</script>{{ 7*7 }}'
LABEL = "</svg></td><img src=x onerror=document.title='hacked'>"
SECTIONS = ["verdict", "findings", "missingness", "traces", "distributions", "models", "timings"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += f"{data} " * (self.lasttag != "style")

    def attributes(self, tag, name):
        return [attributes.get(name) for found, attributes in self.tags if found == tag]

    def assert_inert(self):
        assert not {tag for tag, _ in self.tags} & {"script", "img", "link", "iframe"}
        assert not [name for _, each in self.tags for name in each if re.match("on|src|href", name)]


@pytest.fixture(scope="module")
def run():
    return micefleet.impute(clinic_table(500), m=2)


@pytest.fixture(scope="module")
def hostile():
    table = clinic_table(500).rename(columns={"pain": NAME})
    table[NAME] = table[NAME].cat.rename_categories({"none": LABEL}).cat.add_categories("<b>unused")
    return micefleet.impute(table, m=2)


def test_sections_come_in_order_and_need_nothing_else(run):
    page = Page(run.report())
    assert page.attributes("section", "id") == SECTIONS
    assert "Converged, with no findings" in page.text
    assert page.attributes("svg", "class") == ["trace"] * 12 + ["histogram"] * 2
    assert not re.search(r"https?:|url\(|@import|\bnan\b", run.report())
    page.assert_inert()


def test_figures_are_the_tables_own(run):
    table, text = clinic_table(500), " ".join(Page(run.report()).text.split())
    assert f"pain {table.pain.isna().sum()} {table.pain.isna().mean():.0%}" in text
    assert f" {table.notna().all(axis=1).mean():.0%} " in text.partition("Gaps Share")[2][:6]
    imputed = np.mean([(run.complete(each).smoker[table.smoker.isna()] == "yes").mean() for each in range(2)])
    assert f"yes {(table.smoker.dropna() == 'yes').mean():.0%} → {imputed:.0%}" in text
    for column, parameter in [("sbp", "age"), ("pain", "sbp"), ("smoker", "sbp")]:
        assert f"{parameter} {run.audit(0, run.sweeps, column).fitted[0][parameter]:.3g}" in text


def test_it_is_written_where_asked(run, tmp_path):
    path = tmp_path / "new folder" / "résumé.html"
    assert run.report(path) == path.read_text(encoding="utf-8")
    with pytest.raises(micefleet.InputError, match="is a folder"):
        run.report(tmp_path)


def test_hostile_names_and_labels_stay_text(hostile):
    for html in (hostile.report(), hostile._repr_html_()):
        Page(html).assert_inert()
        assert NAME in Page(html).text
        assert "<b>unused" in Page(html).text
    assert LABEL in Page(hostile.report()).text


def test_nothing_singles_out_a_row():
    table = clinic_table(500).astype({"clinic": object})
    table.loc[0, ["clinic", "bmi"]] = "Ada's own clinic", 7654.3
    table.loc[10:60, "clinic"] = None
    table["fee"] = np.where(table.index == 5, np.nan, 1000.0 + table.index)
    text = Page(micefleet.impute(table, m=2, sweeps=4).report()).text
    assert not re.search(r"Ada|P000|7,?654|7\.65", text)
    charted, patterns = text.partition("Traces")[2].partition("Models")[0], text.partition("Share")[2]
    assert "bmi" in charted
    assert "fee" not in charted
    assert min(map(float, re.findall(r"([\d.]+)%", patterns.partition("pain")[0]))) >= 1


def test_a_failed_verdict_leads():
    rng = np.random.default_rng(0)
    x = pd.Series(rng.standard_normal(5_000))
    table = pd.DataFrame({"x": x[:2_550], "y": (x + 0.14 * rng.standard_normal(5_000))[2_450:]})
    text = Page(micefleet.impute(table, sweeps=10).report()).text
    assert text.index("Not converged") < text.index("not_converged") < text.index("· not converged")


@pytest.mark.parametrize("rows", [3, 12, 200])
def test_odd_columns_are_drawn(rows):
    rng = np.random.default_rng(1)
    days = pd.to_timedelta(rng.integers(2_000, size=rows), "D")
    table = pd.DataFrame(
        {
            "date": pd.Timestamp("2020-01-01") + days,
            "wait": days,
            "tiny": 1e-12 * rng.random(rows),
            "huge": pd.array(2**60 + rng.integers(1_000, size=rows), "Int64"),
            "constant": 1.5,
            "town": rng.choice(list("abcdefghijkl"), rows),
        }
    )
    table = table.mask((rng.random(table.shape) < 0.3) & (np.arange(rows) > 1)[:, None])
    table.iloc[-1] = None
    page = Page(micefleet.impute(table, m=1, sweeps=3).report())
    assert page.attributes("section", "id") == SECTIONS
    assert all(re.fullmatch(r"M[-\d, ]+", path) for path in page.attributes("path", "d"))


@pytest.mark.parametrize("longer", [0, 1])
def test_each_chain_is_read_at_its_own_places(tmp_path, longer):
    table = clinic_table(300)
    micefleet.impute(table, tmp_path / "run", m=2, sweeps=4)
    plain = gather(StoredRun(Location.parse(tmp_path / "run"), None))
    log = AuditLog(plain.logs[longer])
    for entries in log.entries.values():
        entries[:0] = entries[:3]
    logs = [log.to_record() if chain == longer else each for chain, each in enumerate(plain.logs)]
    uneven = dataclasses.replace(plain, logs=logs)
    assert sections.column_seconds(uneven) == sections.column_seconds(plain)
    assert diagnose(uneven) == diagnose(plain)
    for name in plain.plan.steps:
        assert sections.traces(uneven, name) == sections.traces(plain, name) != []


def test_chains_may_end_with_other_methods_and_parameters(tmp_path):
    found = []
    for name, settings in {
        "plain": {},
        "other": {"methods": {"ordinal": "polyreg", "continuous": "sample"}, "max_predictors": 1},
    }.items():
        micefleet.impute(clinic_table(300), tmp_path / name, m=1, sweeps=4, **settings)
        found.append(gather(StoredRun(Location.parse(tmp_path / name), None)))
    for own, other in (found, found[::-1]):
        mixed = dataclasses.replace(own, logs=own.logs + other.logs)
        assert diagnose(mixed).converged == diagnose(own).converged
        for name in own.plan.steps:
            drawn = sections.traces(mixed, name)
            assert [chart.title for chart in drawn] == [chart.title for chart in sections.traces(own, name)]
            assert max(len(chart.paths) for chart in drawn) == 2


def test_iris_has_a_report():
    table = load_iris(as_frame=True).frame
    for seed in range(3):
        run = micefleet.impute(table.mask(np.random.default_rng(seed).random(table.shape) < 0.2))
        assert Page(run.report()).attributes("section", "id") == SECTIONS


def test_columns_may_be_named_as_parameters_are():
    table = well_mixed(300, 3, 0.2, 0)
    methods = {"continuous": "norm"}
    plain, odd = (
        Page(micefleet.impute(table.set_axis(names, axis=1), m=2, sweeps=4, methods=methods).report())
        for names in (["a", "b", "c"], ["share of", "mean", "sigma"])
    )
    assert odd.attributes("path", "d") == plain.attributes("path", "d")


def test_a_table_without_gaps_has_a_report():
    page = Page(micefleet.impute(clinic_table(100).dropna()).report())
    assert page.attributes("section", "id") == ["verdict", "findings", "timings"]


def test_charts_are_limited_in_number():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((300, 60)) < 0.1, np.nan, rng.standard_normal((300, 60)))
    page = Page(micefleet.impute(pd.DataFrame(values), m=7, sweeps=3, max_predictors=3).report())
    assert len(page.attributes("path", "d")) == 48 * (3 * 5 + 2)
    assert "12 more columns are not charted" in page.text


def test_a_notebook_shows_the_summary_even_of_new_rows(run):
    assert "Findings: none" in run._repr_html_()
    assert "from the models of" in run.apply(clinic_table(50, seed=1))._repr_html_()


@pytest.mark.slow
def test_chromium_shows_the_page_and_runs_nothing(hostile, tmp_path):
    chromium = shutil.which("chromium")
    assert chromium, "Install chromium."
    # Without its content policy, so that only escaping protects the page, and with a script to measure it.
    probe = """<script>onload = () => document.body.dataset.seen = JSON.stringify([
        document.title, document.images.length, document.documentElement.scrollWidth <= innerWidth,
        [...document.querySelectorAll("path")].every(path => path.getBBox().width > 200),
        document.querySelectorAll("path").length > 20])</script>"""
    path = tmp_path / "report.html"
    path.write_text(re.sub(r"<meta http-equiv.*", "", hostile.report()) + probe, encoding="utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        f"--user-data-dir={tmp_path / 'profile'}",
        *offline,
    ]
    shown = subprocess.run(
        [chromium, *flags, "--dump-dom", path.as_uri()],
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        check=True,
    )
    page = Page(shown.stdout)
    assert page.attributes("body", "data-seen") == ['["Imputation report",0,true,true,true]']
    assert NAME in page.text
    assert LABEL in page.text
