"""Giving sandboxed tools the packages that they have on the host, and warning of what still differs."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from .._concurrency.threads import in_thread
from .._core.session import Session
from .._errors import ProtocolError
from .._operations.distributions import Package, package_of
from .._operations.packages import needs_of
from .._telemetry import logger
from .._wire.messages import Request
from .._wire.parsing import Malformed, expect, parse_json
from .._wire.text import printable
from .packing import PackedTool


@dataclass(frozen=True)
class _Found:
    """What the sandbox has of a package. The version is empty if the module is there without its metadata."""

    version: str | None
    is_imported: bool


class ToolEnvironment:
    """What surrounds the tools in one sandbox. The sandbox is asked once about each module and variable.

    Attributes:
        installed: The requirements that were installed for tools.
    """

    def __init__(self, session: Session) -> None:
        self.installed: list[str] = []
        self._session = session
        self._settled_modules: set[str] = set()
        self._has_variable: dict[str, bool] = {}

    async def prepare(self, tools: Mapping[str, PackedTool], requested: list[str]) -> dict[str, str]:
        """Install what the tools need, and return by name why a tool cannot have it.

        `requested` is what the user has had installed. Those versions are the user's choice, and they stay.
        """
        modules = {module for tool in tools.values() for module in tool.modules} - self._settled_modules
        variables = {name for tool in tools.values() for name in tool.variables if os.environ.get(printable(name))}
        problems: dict[str, str] = {}
        if modules or variables - self._has_variable.keys():
            packages = await in_thread(lambda: {module: package_of(module) for module in sorted(modules)})
            found = await self._survey(packages.values(), sorted(variables))
            unavailable = await self._install_missing(packages.values(), found)
            await self._match_versions(packages.values(), found, requested)
            problems = {module: unavailable[each] for module, each in packages.items() if each in unavailable}
            self._settled_modules |= modules - problems.keys()
        for name, tool in tools.items():
            for variable in sorted(tool.variables & variables):
                if not self._has_variable[variable]:
                    _warn_of_variable(name, variable)
        return {name: problems[each] for name, tool in tools.items() for each in tool.modules if each in problems}

    async def _survey(self, packages: Iterable[Package], variables: list[str]) -> dict[Package, _Found]:
        session = self._session
        asked = list({each for package in packages for each in (package, *package.private_dependencies)})
        args = {"packages": [[each.name or each.module, each.module] for each in asked], "variables": variables}
        reply = await session.request(Request("survey", args, session.limits.transfer_timeout))
        try:
            versions, imported, are_set = (expect(part, list) for part in expect(parse_json(reply.body), list))
            self._has_variable.update(zip(variables, map(bool, are_set), strict=True))
            return {
                package: _Found(
                    None if version is None else printable(expect(version, str)[:50]), bool(is_imported)
                )
                for package, version, is_imported in zip(asked, versions, imported, strict=True)
            }
        except (Malformed, ValueError) as error:
            raise ProtocolError(f"The sandbox's report on its packages is malformed: {error}.") from None

    async def _install_missing(
        self, packages: Iterable[Package], found: dict[Package, _Found]
    ) -> dict[Package, str]:
        """Return the reason for each package that the sandbox still lacks."""
        reasons, missing = {}, []
        for package in packages:
            if found[package].version is not None:
                continue
            needed = (package, *package.private_dependencies)
            if private := [each for each in needed if each.is_private and found[each].version is None]:
                reasons[package] = (
                    f"it needs {private[0].name or private[0].module}, which this process did not get from a "
                    "package index, so it is not fetched by that name. "
                    "Put its wheel, folder or URL in additional_imports."
                )
            else:
                missing.append(package)
        if failure := await self._install(missing):
            names = ", ".join(dict.fromkeys(package.module or package.name for package in missing))
            reason = (
                f"its packages could not be installed. List the distributions that provide {names} in "
                f"additional_imports. {failure}"
            )
            reasons |= dict.fromkeys(missing, reason)
        return reasons

    async def _match_versions(
        self, packages: Iterable[Package], found: dict[Package, _Found], requested: list[str]
    ) -> None:
        """Replace another version with the host's where that is safe, and warn where it is not."""
        differing = {each for each in packages if each.version and found[each].version not in (None, each.version)}
        if not differing:
            return
        chosen = await in_thread(_distribution_names, requested)
        replaceable = {
            package
            for package in differing
            if not (package.is_private or package.private_dependencies)
            and not (package.name in chosen or found[package].is_imported)
        }
        if not await self._install(replaceable):
            differing -= replaceable
        for package in differing:
            warnings.warn(
                f"A tool imports {package.module}, which is {package.name} {package.version} in this process and "
                f"{found[package].version or 'of no known version'} in the sandbox. To match them, put "
                f"{'its wheel, folder or URL' if package.is_private else package.requirement} in "
                "additional_imports, or name the tool in host_tools.",
                stacklevel=1,
            )

    async def _install(self, packages: Collection[Package]) -> str | None:
        """Return the installer's words if it fails."""
        session = self._session
        requirements = sorted({package.requirement for package in packages if package.name})
        needs = [["", each] for each in requirements] + [[each.module, ""] for each in packages if not each.name]
        if not needs:
            return None
        if requirements:
            logger.info("Sandbox %s: installing %s for tools", session.sandbox.label, ", ".join(requirements))
        if error := await session.try_install(needs):
            return str(error)
        self.installed += requirements
        return None


def _distribution_names(specs: list[str]) -> set[str]:
    names = (re.split(r"[^\w.-]", requirement)[0] for _, requirement in needs_of(specs))
    return {canonicalize_name(name) for name in names}


def _warn_of_variable(tool: str, variable: str) -> None:
    warnings.warn(
        f"The tool {tool} reads the environment variable {variable}, which is set in this process and not in the "
        f"sandbox. Give it to the backend in env or secret_env, or pass host_tools=[{tool!r}] to the executor.",
        stacklevel=1,
    )
