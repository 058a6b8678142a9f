"""Small wheels, and a package index on loopback that serves them."""

import inspect
import zipfile
from pathlib import Path

from support.web import Site


def make_wheel(folder, distribution, module, version="1.0", *, source="", metadata="", files=None):
    """`files` adds to the wheel, by name. INFO in a name stands for its .dist-info folder."""
    path = Path(folder, f"{distribution}-{version}-py3-none-any.whl")
    contents = {
        f"{module}.py": f"VERSION = {version!r}\n{source}",
        "INFO/METADATA": f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n{metadata}",
        "INFO/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "INFO/RECORD": "",
        **(files or {}),
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in contents.items():
            member = zipfile.ZipInfo(name.replace("INFO", f"{distribution}-{version}.dist-info"))
            member.external_attr = (0o100755 if "/scripts/" in name else 0o100644) << 16
            wheel.writestr(member, text)
    return path


def make_project(folder, build="source = Path('mine.py').read_text()", metadata="", files=None):
    """A project whose build runs `build`, which leaves the source of the module `mine` in `source`.

    The wheel also gets all that is in the folder `src` by then.
    """
    files = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "build"\nbackend-path = ["."]',
        "build.py": (
            f"import os, zipfile\nfrom pathlib import Path\n{inspect.getsource(make_wheel)}\n"
            f"def build_wheel(folder, *_, **__):\n    {build}\n"
            "    files = {str(path.relative_to('src')): path.read_text() for path in Path('src').rglob('*.py')}\n"
            f"    return make_wheel(folder, 'mine', 'mine', metadata={metadata!r}, files=files | {{'mine.py': source}}).name"
        ),
        **(files or {}),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


class Index(Site):
    """Its pages are the listings of its folders, which is all that pip asks of an index."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/simple"

    def add(self, name, version="1.0", **options):
        folder = self.folder / "simple" / name
        folder.mkdir(parents=True, exist_ok=True)
        return make_wheel(folder, name, name, version, **options)
