"""The settings that change results, in the standard library, NumPy, pandas and Matplotlib.

A setting is read as the call that makes it so: a module, the name of a function there, and the arguments.
"""

from __future__ import annotations

import codecs
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from contextvars import Context
from typing import Any

Setting = tuple[str, str, tuple[Any, ...], dict[str, Any]]
LIBRARIES = ("numpy", "pandas", "matplotlib", "mpl_toolkits")
_REBUILDERS = f"{__package__}.rebuilders"
# Each is a module, a function of it that reads the setting, and one that takes what that returns.
_PAIRS = (
    ("sys", "getrecursionlimit", "setrecursionlimit"),
    ("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    ("socket", "getdefaulttimeout", "setdefaulttimeout"),
    ("calendar", "firstweekday", "setfirstweekday"),
    ("csv", "field_size_limit", "field_size_limit"),
    ("decimal", "getcontext", "setcontext"),
)
_DIALECT = ("delimiter", "quotechar", "escapechar", "doublequote", "skipinitialspace", "lineterminator", "quoting")
_STOCK_DIALECTS = ("excel", "excel-tab", "unix")


def describe_present() -> dict[str, str]:
    """The decimal context is left out, and so is always saved, since a variable may hold it."""
    return {name: repr(setting) for name, setting in _of_standard_library() if name != "decimal.setcontext"}


def changed(first: dict[str, str]) -> dict[str, Setting]:
    """By name, each setting that differs from what `describe_present` found, or from its library's default."""
    found = {name: setting for name, setting in _of_standard_library() if first.get(name) != repr(setting)}
    for name, read in (("numpy", _of_numpy), ("pandas", _of_pandas), ("matplotlib", _of_matplotlib)):
        # A file of the code's may have the library's name.
        if (library := sys.modules.get(name)) and hasattr(library, "__path__"):
            found.update(read(library))
    return found


def random_states() -> dict[str, Setting]:
    states = {"random.seed": _call("random", "setstate", sys.modules["random"].getstate())}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy.random.seed"] = _call("numpy.random", "set_state", numpy_random.get_state(legacy=False))
    return states


def error_handlers(names: list[str]) -> Iterator[tuple[str, Setting]]:
    """Python cannot list those that are registered, so each has to be asked for."""
    for name in names:
        with suppress(LookupError, ValueError):
            yield f"the error handler {name}", _call("codecs", "register_error", name, codecs.lookup_error(name))


def _call(module: str, function: str, /, *args: Any, **kwargs: Any) -> Setting:
    return module, function, args, kwargs


def _of_standard_library() -> Iterator[tuple[str, Setting]]:
    modules = sys.modules
    for module, getter, setter in _PAIRS:
        if read := getattr(modules.get(module), getter, None):
            yield f"{module}.{setter}", _call(module, setter, read())
    os.umask(mask := os.umask(0o077))
    yield "os.umask", _call("os", "umask", mask)
    if len(sys.argv) > 1:
        yield "sys.argv", _call("sys", "argv.__init__", list(sys.argv))
    yield "warnings.filters", _call(_REBUILDERS, "set_warning_filters", list(modules["warnings"].filters))
    yield f"the time zone {modules['time'].tzname[0]}", _call("time", "tzset")
    yield "gc.set_threshold", _call("gc", "set_threshold", *modules["gc"].get_threshold())
    if not modules["gc"].isenabled():
        yield "gc.disable", _call("gc", "disable")
    if locale := modules.get("_locale"):
        yield "locale.setlocale", _call("locale", "setlocale", locale.LC_ALL, locale.setlocale(locale.LC_ALL))
    if csv := modules.get("_csv"):
        for name in sorted(set(csv.list_dialects()).difference(_STOCK_DIALECTS)):
            options = {option: getattr(csv.get_dialect(name), option) for option in _DIALECT}
            yield f"the csv dialect {name}", _call("csv", "register_dialect", name, **options)
    if (mimetypes := modules.get("mimetypes")) and mimetypes.inited:
        usual = mimetypes.MimeTypes(filter(os.path.isfile, mimetypes.knownfiles)).types_map[True]
        for suffix, kind in mimetypes.types_map.items() - usual.items():
            yield f"the type of {suffix}", _call("mimetypes", "add_type", kind, suffix)
    if decimal := modules.get("decimal"):
        for name in ("prec", "rounding"):  # A new thread's context starts from these.
            value = getattr(decimal.DefaultContext, name)
            yield f"the default decimal {name}", _call("decimal", "DefaultContext.__setattr__", name, value)
    if (mock := modules.get("unittest.mock")) and (patchers := list(mock._patch._active_patches)):
        yield "the patches of unittest.mock", _call(mock.__name__, "_patch._active_patches.extend", patchers)
    if sqlite := modules.get("_sqlite3"):
        for (kind, _), adapter in sqlite.adapters.items():
            if not _is_of_sqlite(adapter):
                yield f"the sqlite3 adapter of {kind.__name__}", _call("sqlite3", "register_adapter", kind, adapter)
        for name, converter in sqlite.converters.items():
            if not _is_of_sqlite(converter):
                yield f"the sqlite3 converter {name}", _call("sqlite3", "register_converter", name, converter)
    if tree := modules.get("xml.etree.ElementTree"):
        for uri, prefix in tree._namespace_map.items():
            yield f"the XML prefix {prefix}", _call(tree.__name__, "register_namespace", prefix, uri)
    if logging := modules.get("logging"):
        yield from _of_logging(logging)


def _is_of_sqlite(function: object) -> bool:
    return getattr(function, "__module__", None) == "sqlite3.dbapi2"


def _of_logging(logging: Any) -> Iterator[tuple[str, Setting]]:
    yield "logging.disable", _call("logging", "disable", logging.root.manager.disable)
    if logging._warnings_showwarning:
        yield "logging.captureWarnings", _call("logging", "captureWarnings", True)
    for level, name in logging._levelToName.items():
        yield f"the logging level {name}", _call("logging", "addLevelName", level, name)
    for name, logger in [(None, logging.root), *logging.root.manager.loggerDict.items()]:
        if not isinstance(logger, logging.Logger):
            continue
        attributes = {key: getattr(logger, key) for key in ("handlers", "filters", "propagate", "disabled")}
        has_handlers = any(type(handler) is not logging.NullHandler for handler in logger.handlers)
        if not name or logger.level or has_handlers or logger.filters or logger.disabled or not logger.propagate:
            library = name if has_handlers and name in sys.modules else None
            yield (
                f"the logger {logger.name}",
                _call(_REBUILDERS, "set_logger", name, library, logger.level, attributes),
            )


def _of_numpy(numpy: Any) -> Iterator[tuple[str, Setting]]:
    # From NumPy 2.1 on these belong to the context, so a new one has the defaults.
    has_defaults = numpy.lib.NumpyVersion(numpy.__version__) >= "2.1.0"
    for getter, setter in (("get_printoptions", "set_printoptions"), ("geterr", "seterr")):
        present, defaults = getattr(numpy, getter)(), Context().run(getattr(numpy, getter))
        if options := {key: value for key, value in present.items() if not has_defaults or value != defaults[key]}:
            yield f"numpy.{setter}", _call("numpy", setter, **options)


def _of_pandas(pandas: Any) -> Iterator[tuple[str, Setting]]:
    config, options = sys.modules["pandas._config.config"], {}
    for name, option in config._registered_options.items():
        value = config._global_config
        for key in name.split("."):
            value = value[key]
        if value is not option.defval and value != option.defval:
            options[name] = value
    if options:
        yield "pandas.set_option", _call(_REBUILDERS, "set_pandas_options", options)
    for kind in ("DataFrame", "Series", "Index"):
        for name, member in vars(getattr(pandas, kind)).items():
            accessor = getattr(member, "_accessor", None)
            if isinstance(accessor, type) and not accessor.__module__.startswith("pandas."):
                yield f"the accessor {kind}.{name}", _call(_REBUILDERS, "add_accessor", kind, name, accessor)


def _of_matplotlib(matplotlib: Any) -> Iterator[tuple[str, Setting]]:
    # Read as a plain dict, since asking for the backend would choose one.
    first = dict(dict.items(matplotlib.rcParamsOrig))
    options = {key: value for key, value in dict.items(matplotlib.rcParams) if value != first.get(key)}
    if not isinstance(options.get("backend", ""), str):
        del options["backend"]
    if options:
        yield "matplotlib.rcParams", _call("matplotlib", "rcParams.update", options)
    for name in sorted(set(matplotlib.colormaps).difference(matplotlib.colormaps._builtin_cmaps)):
        yield f"the colormap {name}", _call(_REBUILDERS, "add_colormap", name, matplotlib.colormaps[name])
    colors = matplotlib.colors
    stock = colors.XKCD_COLORS | colors.CSS4_COLORS | colors.TABLEAU_COLORS | colors.BASE_COLORS
    for one, other in (("gray", "grey"), ("grey", "gray")):  # The table has both spellings.
        stock = {name.replace(one, other): color for name, color in stock.items() if one in name} | stock
    for name, color in colors.get_named_colors_mapping().items():
        if color is not stock.get(name):
            yield f"the color {name}", _call(colors.__name__, "_colors_full_map.__setitem__", name, color)
    if (helpers := sys.modules.get("matplotlib._pylab_helpers")) and helpers.Gcf.figs:
        figures = [(number, manager.canvas.figure) for number, manager in helpers.Gcf.figs.items()]
        yield "the figures of pyplot", _call(_REBUILDERS, "set_pyplot_figures", figures)
