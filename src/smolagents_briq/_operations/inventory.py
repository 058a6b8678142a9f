"""Asking a sandbox what it has: its Python, its notable packages, its files and its size."""

from __future__ import annotations

from dataclasses import dataclass

from .._core.session import Session
from .._errors import ProtocolError
from .._wire.messages import Request
from .._wire.parsing import Malformed, expect, parse_json

_MOST_NAMES = 36
# A local sandbox sees every package of the host's, and most are only there because another needs them.
_NOTABLE = """
    numpy pandas polars pyarrow duckdb scipy sympy statsmodels sklearn xgboost lightgbm torch tensorflow jax
    transformers numba networkx matplotlib seaborn plotly PIL cv2 skimage requests httpx bs4 lxml yaml sqlalchemy
    openpyxl docx pptx pypdf pdfplumber fitz reportlab nltk spacy geopandas shapely pytest
""".split()  # noqa: SIM905 (a list would take a line for each)


@dataclass(frozen=True)
class Inventory:
    """What the sandbox says of itself. The code may have chosen `names`, so they need quoting."""

    python: str
    modules: list[str]
    names: list[str]
    name_count: int
    memory_mb: int
    disk_mb: int


async def take_inventory(session: Session) -> Inventory | None:
    """None if the kernel cannot say, as when the code has left it no memory or no descriptor."""
    args = {"modules": _NOTABLE, "most_names": _MOST_NAMES}
    reply = await session.request(Request("inventory", args, session.limits.transfer_timeout))
    if reply.status != "ok":
        return None
    try:
        report = expect(parse_json(reply.body), dict)
        python, modules, names = (expect(report.get(key), list) for key in ("python", "modules", "names"))
        return Inventory(
            python=".".join(str(_count(part)) for part in python[:2]),
            modules=[module for module in _NOTABLE if module in modules],
            names=[expect(name, str) for name in names[:_MOST_NAMES]],
            **{key: _count(report.get(key)) for key in ("name_count", "memory_mb", "disk_mb")},
        )
    except Malformed as error:
        raise ProtocolError(f"The sandbox's report on itself is malformed: {error}.") from None


def _count(value: object) -> int:
    if not 0 <= (number := expect(value, int)) < 2**48:
        raise Malformed("a figure is out of range")
    return number
