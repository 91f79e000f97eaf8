"""What the source imports is declared, and the undocumented parts of libraries still do what it needs."""

import ast
import asyncio
import inspect
import sys
import threading
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path
from subprocess import run

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.services import clean_environment, wait_until

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = {canonicalize_name(each.name): each for each in map(Requirement, PROJECT["dependencies"])}
FENCED = {
    "numba_internals.py": ("numba.core", "numba.np"),
    "prefect_internals.py": (
        "prefect.server",
        "prefect.events",
        "prefect.logging.",
        "prefect._",
        "prefect_dask.",
    ),
}


def imports():
    """Each file's name with each module that it imports."""
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path.name, node.module


def test_every_import_is_declared_and_every_requirement_is_imported():
    extras = (each for name, each in PROJECT["optional-dependencies"].items() if name not in ("test", "lint"))
    optional = {canonicalize_name(Requirement(text).name) for texts in extras for text in texts}
    packages = {module.partition(".")[0] for _, module in imports()} - sys.stdlib_module_names - {"micefleet"}
    providers = packages_distributions()
    used = {canonicalize_name(providers.get(package, [package])[0]) for package in packages}
    assert used - optional == set(REQUIRED)


def test_the_image_pins_every_requirement_within_its_bounds():
    lines = (ROOT / "deploy/constraints.txt").read_text().split()
    pins = dict(line.split("==") for line in lines)
    assert [name for name, each in REQUIRED.items() if pins.get(name, "0") not in each.specifier] == []


@pytest.mark.parametrize("name", ["distributed", "numba", "prefect", "prefect-dask"])
def test_a_library_whose_internals_are_used_has_an_upper_bound(name):
    assert "<" in {each.operator for each in REQUIRED[name].specifier}
    assert version(name) in REQUIRED[name].specifier


@pytest.mark.parametrize("fence", FENCED)
def test_internals_are_imported_in_one_module(fence):
    assert {file for file, module in imports() if module.startswith(FENCED[fence])} == {fence}


KERNEL = """
import numpy as np
from numba.core.registry import cpu_target
from micefleet.numerics.jit import first_lane, kernel, load, plus

@kernel
def total(values):
    return first_lane(plus(load(values, 0), load(values, 0)))

context, readied = cpu_target.target_context, []
refresh, context.refresh = context.refresh, lambda: readied.append(refresh())
print(total(np.full(8, 14.0)), sum(total.stats.cache_hits.values()), bool(readied))
"""


def test_numba_loads_a_cached_kernel_without_readying_its_compiler(tmp_path):
    (script := tmp_path / "script.py").write_text(KERNEL)
    environment = clean_environment({"NUMBA_CACHE_DIR": str(tmp_path)})
    printed = [
        run([sys.executable, script], env=environment, capture_output=True, text=True) for _ in range(2)
    ]
    assert [each.stdout or each.stderr for each in printed] == ["28.0 0 True\n", "28.0 1 False\n"]


def test_numba_leaves_its_runtime_out_and_names_the_processors_features():
    from numba.core.registry import cpu_target

    from micefleet.numerics import jit, numba_internals

    with pytest.raises(Exception, match="NRT required"):
        jit.inlined(lambda size: np.empty(size).size)(3)
    assert {feature[0] for feature in numba_internals.target_features(cpu_target.target_context)} <= {
        "+",
        "-",
    }


def _answer_in_reverse(dask_worker):
    from micefleet.cluster.dask_internals import answer_peers

    async def answer(order):
        return order[::-1]

    answer_peers(dask_worker, answer)


_STARTED, _MAY_END = threading.Event(), threading.Event()


def test_dask_workers_reach_each_other_and_show_their_state():
    from distributed import Client, LocalCluster

    from micefleet.cluster import dask_internals as internals

    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=3, memory_limit=10**10, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        first, second = cluster.workers.values()

        def wait(coroutine):
            return asyncio.run_coroutine_threadsafe(coroutine, internals.event_loop(first)).result(60)

        assert internals.connection_of(client)["address"] == cluster.scheduler_address
        assert internals.thread_count(first) == 3
        assert 0 < internals.memory_limit(first) <= 10**10
        assert wait(internals.living_workers(first)) == {first.address: 3, second.address: 3}
        wait(internals.run_on_peer(first, second.address, _answer_in_reverse))
        assert wait(internals.ask_peer(first, second.address, b"abc")) == b"cba"

        future = client.submit(_run_until_told, key="task", workers=[first.address])
        assert _STARTED.wait(60)
        client.cancel([future])
        assert not internals.have_ended(first, ["task"])
        _MAY_END.set()
        wait_until(lambda: internals.have_ended(first, ["task"]), "the cancelled task had ended")
        assert internals.is_connected(client) and not internals.is_closing(first)
    assert internals.is_closing(first) and not internals.is_connected(client)


def _run_until_told():
    _STARTED.set()
    _MAY_END.wait(60)


def test_prefect_still_words_a_shutdown_as_expected():
    """The rest of `prefect_internals` runs against real servers in tests/integration/test_flow.py."""
    from micefleet.orchestration import prefect_internals  # isort: skip
    from prefect.runner._cancellation_manager import CancellationManager
    from prefect.states import Cancelled

    message = inspect.signature(CancellationManager.cancel_all).parameters["state_msg"].default
    assert prefect_internals.cancelled_by_shutdown(Cancelled(message=message))
    assert not prefect_internals.cancelled_by_shutdown(Cancelled())
