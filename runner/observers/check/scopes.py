"""The experiment's own code: its open frames, its modules, and their syntax trees."""

import ast
import contextlib
import functools
import linecache
import os
import sys
import sysconfig
import warnings
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from runner.loop.frames import local_variables

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_LAUNCHERS = ("runner.launch.", "runner.cli.")
Function = ast.FunctionDef | ast.Lambda | ast.Module


@dataclass
class Scope:
    """A frame's variables, or a module's."""

    key: str
    place: str
    variables: dict[str, Any]
    frame: FrameType | None = None


class Project:
    def __init__(self, maker: CodeType | None) -> None:
        """`maker` is the function that made the `Run`. Its callers are no part of the experiment."""
        self._last = maker
        self._packages: set[str] = set()
        self._trees: dict[str, dict[tuple[str, int], Function]] = {}

    def include(self, frame: FrameType) -> None:
        """The package that holds a loop is the project's, even if it is installed."""
        name = str(frame.f_globals.get("__name__"))
        self._packages.add(name if name.startswith("runner.") else name.partition(".")[0])

    def owns(self, names: dict[str, Any]) -> bool:
        """Whether these are the globals of one of the project's modules."""
        name, file = str(names.get("__name__")), names.get("__file__")
        if name in self._packages or name.partition(".")[0] in self._packages or name == "__main__":
            return True
        if not isinstance(file, str) or name.partition(".")[0] == "runner":
            return False
        return not file.startswith(_LIBRARIES) and "-packages" not in file

    def owns_class(self, kind: type) -> bool:
        return self.owns(getattr(sys.modules.get(str(kind.__module__)), "__dict__", {}))

    def frames(self) -> list[Scope]:
        """Outermost first."""
        found: list[FrameType] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_LAUNCHERS):
            found += [frame] if self.owns(frame.f_globals) else []
            frame = None if frame.f_code is self._last else frame.f_back
        scopes: list[Scope] = []
        for frame in reversed(found):
            module = module_scope(frame.f_globals)
            if frame.f_code.co_name == "<module>":
                scopes.append(Scope(module.key, module.place, module.variables, frame))
                continue
            key = f"{module.key}:{frame.f_code.co_qualname}"
            key += "'" * sum(scope.key.rstrip("'") == key for scope in scopes)
            scopes.append(Scope(key, f"{module.place}, in {frame.f_code.co_name}", local_variables(frame), frame))
        return scopes

    def tree(self, code: CodeType, names: dict[str, Any]) -> Function | None:
        """None if the source is not at hand."""
        if code.co_filename not in self._trees:
            self._trees[code.co_filename] = _functions_in("".join(linecache.getlines(code.co_filename, names)))
        return self._trees[code.co_filename].get(
            (code.co_name, 1 if code.co_name == "<module>" else code.co_firstlineno)
        )


@functools.lru_cache(8)
def _functions_in(source: str) -> dict[tuple[str, int], Function]:
    found: dict[tuple[str, int], Function] = {}
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        found["<module>", 1] = module = ast.parse(source)
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef):
                found[node.name, (node.decorator_list[0] if node.decorator_list else node).lineno] = node
            elif isinstance(node, ast.Lambda):
                found["<lambda>", node.lineno] = node
    return found


def module_scope(names: dict[str, Any]) -> Scope:
    file = names.get("__file__")
    with contextlib.suppress(OSError, TypeError, ValueError):
        file = os.path.relpath(file)  # type: ignore[arg-type]
    return Scope(str(names.get("__name__")), str(file or names.get("__name__")), names)


def holder_of(code: CodeType, name: str, frames: list[Scope]) -> Scope | None:
    """The open frame that a function's free variable belongs to."""
    for scope in reversed(frames):
        outer = scope.frame.f_code if scope.frame else code
        if name in outer.co_cellvars and code.co_qualname.startswith(f"{outer.co_qualname}.<locals>."):
            return scope
    return None


def statements_at(body: list[ast.stmt], line: int) -> list[tuple[list[ast.stmt], int]]:
    """The blocks that hold a line, outermost first, each with the index of the statement that does."""
    for index, statement in enumerate(body):
        if statement.lineno <= line <= (statement.end_lineno or 0):
            parts = (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))
            blocks = (getattr(part, name, []) for part in parts for name in ("body", "orelse", "finalbody"))
            on_its_head = isinstance(statement, ast.For) and line <= (statement.iter.end_lineno or 0)
            inner = () if on_its_head else (statements_at(block, line) for block in blocks)
            return [(body, index), *next(filter(None, inner), [])]
    return []
