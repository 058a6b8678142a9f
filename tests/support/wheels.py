"""Small wheels, and a package index on loopback that serves them."""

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
            wheel.writestr(name.replace("INFO", f"{distribution}-{version}.dist-info"), text)
    return path


class Index(Site):
    """Its pages are the listings of its folders, which is all that pip asks of an index."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/simple"

    def add(self, name, version="1.0", **options):
        folder = self.folder / "simple" / name
        folder.mkdir(parents=True, exist_ok=True)
        return make_wheel(folder, name, name, version, **options)
