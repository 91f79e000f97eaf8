import pytest

from micefleet.cluster import machine

V1 = "cpu,cpuacct/cpu.cfs_quota_us", "cpu,cpuacct/cpu.cfs_period_us", "memory/memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("files", "cores", "limited"),
    [
        ({"cpu.max": "250000 100000", "memory.max": "5000000"}, 3, True),
        (dict(zip(V1, ["250000", "100000", "5000000"], strict=True)), 3, True),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 64, False),
        (dict(zip(V1, ["-1", "100000", "9223372036854771712"], strict=True)), 64, False),
        ({}, 64, False),
    ],
)
def test_a_containers_limits_are_read_from_either_kind_of_cgroup(
    tmp_path, monkeypatch, files, cores, limited
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert machine.machine_cores() == cores
    assert machine.machine_memory() == 5_000_000 if limited else 10**8 < machine.machine_memory() < 10**15
