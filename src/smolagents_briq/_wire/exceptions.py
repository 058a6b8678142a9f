"""A host tool's exception on its way to the code: its classes and its text, and nothing that the text hides."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from contextlib import suppress
from typing import Any, NoReturn


def describe(error: BaseException, message: str) -> dict[str, Any]:
    """What travels of an exception, whose text is to be `message`."""

    def is_shown(value: object) -> bool:
        return type(value) in (str, int) and str(value) in message

    attributes = {**vars(error), "filename": getattr(error, "filename", None)}  # OSError keeps that in a slot.
    return {
        "classes": [[kind.__module__, kind.__name__] for kind in type(error).__mro__],
        "message": message,
        "args": list(error.args) if error.args and all(map(is_shown, error.args)) else [message],
        "attributes": {name: value for name, value in attributes.items() if is_shown(value)},
    }


def rebuild(classes: list[list[str]], message: str, args: list[Any], attributes: dict[str, Any]) -> Exception:
    """An exception with the same name and text, which each of its classes that exists here will catch."""
    name = classes[0][1]
    bases = [kind for module, each in classes if (kind := _find_class(module, each))]
    if classes[0][0] == "builtins" and not attributes and bases and bases[0].__name__ == name:
        with suppress(TypeError):  # Some need arguments that did not travel, as UnicodeDecodeError does.
            if str(error := bases[0](*args)) == message:
                return error
    for first in range(len(bases)):
        with suppress(Exception):  # A class may refuse to be subclassed, or to be made without its arguments.
            return _stand_in(name, bases[first:], message, args, attributes)
    return _stand_in(name, [Exception], message, args, attributes)


def _stand_in(
    name: str, bases: list[type[Exception]], message: str, args: list[Any], attributes: dict[str, Any]
) -> Exception:
    def refuse_attribute(_: Exception, attribute: str) -> NoReturn:
        raise AttributeError(f"This {name} came from a tool on the host, without any attribute {attribute!r}.")

    builtin = next(base for base in bases if base.__module__ == "builtins")
    members = {
        "__module__": "builtins",
        "__init__": builtin.__init__,  # A library's own constructor may need what did not travel.
        "__str__": lambda _: message,
        "__repr__": lambda _: f"{name}({message!r})",
        "__getattr__": refuse_attribute,
    }
    kind: Any = type(name, tuple(bases), members)
    if hasattr(kind, "from_exception_data"):  # pydantic's ValidationError can be made in no other way.
        fault = sys.modules["pydantic_core"].PydanticCustomError("host_tool", message)
        error: Exception = kind.from_exception_data(name, [{"type": fault, "input": None}])
    else:
        error = kind(*args)
    for attribute, value in attributes.items():
        with suppress(AttributeError):  # The class may compute it.
            setattr(error, attribute, value)
    return error


def _find_class(module: str, name: str) -> type[Exception] | None:
    with suppress(Exception):
        if module in sys.modules or _is_installed(module.partition(".")[0]):
            kind: type[Exception] = getattr(importlib.import_module(module), name)
            if issubclass(kind, Exception):
                return kind
    return None


def _is_installed(package: str) -> bool:
    """A file in the working folder may share its name with a module of the host's, and must not be run for that."""
    spec = importlib.util.find_spec(package)
    return spec is not None and (package in sys.stdlib_module_names or "-packages" in (spec.origin or "-packages"))
