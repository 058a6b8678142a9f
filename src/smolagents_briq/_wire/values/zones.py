"""Time zones, by IANA name or as a fixed offset."""

from __future__ import annotations

import datetime as dt
import functools
import zoneinfo
from typing import Any

from ..parsing import Malformed, expect
from .format import Unsendable


def encode(zone: dt.tzinfo) -> str | float:
    name = _name_of(zone)
    if name is not None:
        return name
    offset = zone.utcoffset(None)
    if offset is None:
        raise Unsendable("has a time zone without an IANA name. Convert it to a zoneinfo.ZoneInfo.")
    return offset.total_seconds()


def decode(node: object) -> dt.tzinfo:
    if isinstance(node, float):
        return dt.timezone(dt.timedelta(seconds=node))
    return zoneinfo.ZoneInfo(check_name(node))


def check_name(node: object) -> str:
    name = expect(node, str)
    if not _known_names():
        raise ModuleNotFoundError("No module named 'tzdata'", name="tzdata")
    if name not in _known_names():  # a name is otherwise a path to open
        raise Malformed("unknown time zone")
    return name


def fields_of(moment: dt.datetime) -> dict[str, str]:
    name = _name_of(moment.tzinfo)
    return {} if name is None else {"zone": name}


def restore(moment: dt.datetime, node: dict[str, Any]) -> dt.datetime:
    """Give a moment with a fixed offset its named zone back, where this end agrees on the offset."""
    if "zone" in node and node["zone"] in _known_names():
        for fold in (0, 1):
            zoned = moment.replace(tzinfo=decode(node["zone"]), fold=fold)
            if zoned.utcoffset() == moment.utcoffset():
                return zoned
    return moment


def _name_of(zone: dt.tzinfo | None) -> str | None:
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo, pytz
    return name if isinstance(name, str) else None


_known_names = functools.cache(zoneinfo.available_timezones)
