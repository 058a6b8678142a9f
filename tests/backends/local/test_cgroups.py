"""The made-up cgroup shows the limits that really hold."""

import pytest

from smolagents_briq._backends.local.isolation import cgroups


@pytest.mark.parametrize(
    ("membership", "files", "cpu", "memory"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, "150000", 2**20),
        ("0::/elsewhere", {"cpu.max": "25000 50000", "memory.max": "4096"}, "50000", 4096),
        ("2:cpu,cpuacct:/\n1:memory:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000", "memory/a/memory.limit_in_bytes": "8192"}, "200000", 8192),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "max", 2**20),
    ],
)  # fmt: skip
def test_the_tightest_limit_of_either_version_is_shown(membership, files, cpu, memory, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    shown = cgroups.made_up_files(memory_mb=1)
    assert (shown["/sys/fs/cgroup/cpu.max"], shown["/sys/fs/cgroup/memory.max"]) == (
        f"{cpu} 100000\n",
        f"{memory}\n",
    )
