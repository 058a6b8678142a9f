"""Snapshots that released versions made still open.

`version-1-varied.bin` was made by 0.3.0 on Python 3.11, after it had run `version-1-varied.txt` as one action.
`version-2-varied.bin` was made from the same text, on Python 3.11 too. Never make either again.
"""

import random
import sys
from pathlib import Path

import numpy as np
import pytest

from smolagents_briq import BriqExecutor
from support.helpers import local_backend, require_isolation, save_coverage

STORED = Path(__file__).with_name("stored")
DATA = {
    "plain": "{'n': 2**70, 'z': 1j, 'b': b'\\0', 't': (1, [2]), 's': frozenset({3}), 'r': range(4)}",
    "list(map(str, amounts))": "['1.10', '1/3', '2024-02-29']",
    "counts['a'], groups['new'], recent.maxlen, pattern.match('AA')[0]": "2, [], 2, 'AA'",
    "aliases['one'] is aliases['other'] is shared, cycle[0] is cycle": "True, True",
    "place.read_bytes(), open('../link', 'rb').read()": "bytes(range(256)), bytes(range(256))",
    "sorted(os.listdir()), open('résumé.txt').read()": "['bytes.bin', 'empty', 'résumé.txt'], 'café'",
    "os.stat('../run.sh').st_mode & 0o777, os.stat('../run.sh').st_mtime": "0o755, 1e9",
    "environment is os.environ, out is sys.stdout, os.environ['STAGE'], os.getcwd() in sys.path": "True, True, 'saved', True",
    "basket.total(), type(basket) is shop.prices.Basket, cost is shop.prices.cost": "6, True, True",
    "xml.dom.minidom.parseString('<a/>').firstChild.tagName": "'a'",
    "array.tolist()": "[[0, 1, 2], [3, 4, 5]]",
    "random.random(), np.random.rand()": f"{random.Random(7).random()}, {np.random.RandomState(7).rand()}",
}
CODE = {
    "(rate := 10), scale(2), double(2)": "10, 21, 20",
    "add(), read()": "None, 2",
    "square(3), square.cache_parameters()['maxsize'], kind(1), kind('')": "9, 7, 'int', 'other'",
    "point, dataclasses.replace(point, x=2).x, pair._asdict()": "Point(1), 2, {'left': 1, 'right': 0}",
    "slim.value, hasattr(slim, '__dict__'), planet is Planet.EARTH, planet.mass": "5, False, True, 5.97",
    "shape.name(), shape.sides, str(error), error.count": "'square shape', 0, 'no tea', 2",
}
CODE_NAMES = {
    "scale",
    "make_counter",
    "add",
    "read",
    "square",
    "kind",
    "_",
    "double",
    "Point",
    "point",
    "Pair",
    "pair",
}
CODE_NAMES |= {"Planet", "planet", "Shape", "Square", "shape", "OutOfStock", "error"}
CODE_NAMES |= {"shop", "shop.prices", "Basket", "basket", "cost"}  # From version 2 on, its modules are saved too.
IS_SAME_PYTHON = sys.version_info[:2] == (3, 11)


@pytest.fixture(scope="module", params=[1, 2])
def restored(request, unisolated):
    with BriqExecutor(backend=unisolated()) as executor:
        yield executor, executor.restore((STORED / f"version-{request.param}-varied.bin").read_bytes())
        save_coverage(executor)


def test_only_what_was_skipped_or_compiled_for_another_python_is_missing(restored):
    assert {"lock"} <= set(restored[1]) <= ({"lock"} if IS_SAME_PYTHON else {"lock", "table", *CODE_NAMES})


def test_values_files_and_settings_come_back(restored):
    executor, missing = restored
    for expression, expected in DATA.items():
        if not ("shop" in expression and "shop" in missing):
            assert executor(f"repr(({expression}))").output == executor(f"repr(({expected}))").output
    if "table" not in missing:
        assert executor("table.to_dict('list')").output == "{'n': [1, 2], 'x': [0.5, 1.5]}"
    assert executor("finish(3)").output == 3


@pytest.mark.skipif(not IS_SAME_PYTHON, reason="its functions were compiled by Python 3.11")
def test_functions_and_classes_come_back(restored):
    executor, _ = restored
    for expression, expected in CODE.items():
        assert executor(f"repr(({expression}))").output == executor(f"repr(({expected}))").output


def test_an_old_snapshot_does_not_harm_a_workdir(unisolated, tmp_path):
    """It holds the modules `report` and `tidy`, and beside one that cannot be loaded, an object that removes a file."""
    files = {
        "report.py": "with open('out.csv', 'w') as out: out.write('header')\nLOG = open('log.txt', 'a', buffering=1)\nLOG.write('imported\\n')",
        "tidy.py": "import os\nos.remove('out.csv')",
        "out.csv": "header and rows",
        "log.txt": "imported\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with BriqExecutor(backend=unisolated(workdir=tmp_path)) as executor:
        missing = executor.restore((STORED / "version-1-workdir.bin").read_bytes())
        assert set(missing) - {"Owner", "Bad"} == {"tidy", "lost"} and "would change files" in missing["tidy"]
        assert executor("import gc; gc.collect(); print('later', file=report.LOG); rows").output == "[1]"
        save_coverage(executor)
    assert {name: (tmp_path / name).read_text() for name in files} == files | {"log.txt": "imported\nlater\n"}


def test_an_old_snapshot_does_not_let_compiled_code_harm_a_workdir(tmp_path):
    require_isolation("landlock")
    (tmp_path / "report.py").write_text(
        "import ctypes; written = ctypes.CDLL(None, use_errno=True).creat(b'out.csv', 0o644)\nimport os\nif written < 0: raise OSError(os.strerror(ctypes.get_errno()))"
    )
    (tmp_path / "tidy.py").write_text("print('imported')")
    (tmp_path / "out.csv").write_text("header and rows")
    with BriqExecutor(backend=local_backend(workdir=tmp_path)) as executor:
        missing = executor.restore((STORED / "version-1-workdir.bin").read_bytes())
        assert "would change files" in missing["report"] and "tidy" not in missing
        save_coverage(executor)
    assert (tmp_path / "out.csv").read_text() == "header and rows"
