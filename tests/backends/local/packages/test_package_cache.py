"""What the cache keeps and prunes, and what counts as a change to a project. No installer runs here."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from smolagents_briq._backends.local.packages.cache import Cache
from smolagents_briq._backends.local.packages.sources import Source, parse_source


@pytest.mark.usefixtures("cache")
def test_pruning_takes_only_what_is_old_and_not_in_use():
    cache = Cache()
    cache.create()
    with ExitStack() as held:
        for key in ("old", "held", "used"):
            cache.add_empty(key)
        cache.add_link("link", "old")
        cache.find("held", held)
        live = cache.temporary_folder(held)
        (cache.root / "temporary/abandoned/deep").mkdir(parents=True)
        for path in cache.root.glob("*/*"):
            os.utime(path, (0, 0), follow_symlinks=False)
        with ExitStack() as briefly:
            cache.find("used", briefly)
        cache.prune()
        assert {path.name for path in cache.root.glob("*/*")} == {"held", "used", live.name}
        assert cache.find("old", held) is None


@pytest.mark.parametrize(
    ("requirement", "source"),
    [
        *((name, None) for name in ("acme", "acme[x]>=1", "acme @ https://a.test/acme.whl", "git+https://a.test/acme")),
        ("/a b/c[x,y]", Source(Path("/a b/c"), "[x,y]")),
        ("acme[x] @ file:///a%20b/c.whl", Source(Path("/a b/c.whl"), "[x]")),
        (".", Source(Path.cwd(), "")),
        ("acme-1.tar.gz", Source(Path.cwd() / "acme-1.tar.gz", "")),
    ],
)  # fmt: skip
def test_a_path_is_told_from_a_name(requirement, source):
    assert parse_source(requirement) == source


def test_a_project_is_its_own_files_without_environments_caches_or_secrets(tmp_path):
    project = Source(tmp_path / "project", "")

    def write(*names):
        for path in (project.path / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(path.read_text() + "x" if path.exists() else "x")
        return project.fingerprint(1000)

    first = write("setup.py", "src/a.py")
    assert write(".venv/pyvenv.cfg", "src/__pycache__/a.pyc", "src/.env", ".git/config", ".git/index") == first
    assert write("src/a.py") != first
    (project.path / "link").symlink_to(tmp_path)
    os.mkfifo(project.path / "fifo")
    copy = project.copy_into(tmp_path / "copy")
    assert {str(path.relative_to(copy)) for path in copy.rglob("*")} == {"setup.py", "src", "src/a.py", ".git", ".git/index", "link"}  # fmt: skip
    assert (copy / "link").is_symlink()
