"""What an isolation cannot give an ordinary program is an error that says what to do, and that works."""

import contextlib
import sqlite3

import pytest

from smolagents_briq import BriqExecutor, CodeError, LocalBackend


def test_a_database_in_a_mount_and_a_rename_into_a_workdir(isolation, tmp_path):
    data, work = tmp_path / "data", tmp_path / "work"
    data.mkdir()
    work.mkdir()
    with contextlib.closing(sqlite3.connect(data / "shop.db")) as shop:
        shop.executescript("pragma journal_mode=wal; create table sales (n); insert into sales values (7)")
    with BriqExecutor(backend=LocalBackend(isolation=isolation, mounts={"data": data}, workdir=work)) as executor:
        executor("import os, shutil, sqlite3, tempfile")
        with pytest.raises(CodeError, match=r"sqlite3\.connect\('file:PATH\?immutable=1', uri=True\)"):
            executor("sqlite3.connect('data/shop.db').execute('select n from sales')")
        code = (
            "sqlite3.connect('file:data/shop.db?immutable=1', uri=True).execute('select n from sales').fetchall()"
        )
        assert executor(code).output == "[(7,)]"
        if isolation == "bubblewrap":
            with pytest.raises(CodeError, match=r"shutil\.move"):
                executor("os.replace(tempfile.mkstemp()[1], 'final')")
        executor("shutil.move(tempfile.mkstemp()[1], 'final')")
    assert [path.name for path in work.iterdir()] == ["final"]
