"""Wrappers around the run's loops that count for themselves, and so begin again when a resume jumps."""

import ast
import itertools
from typing import Any

from runner.loop.iterations import Iterations
from runner.observers.check.scopes import Project, Scope, statements_at

_COUNTING = {"enumerate": enumerate, "zip": zip, "islice": itertools.islice, "zip_longest": itertools.zip_longest}
_DRAINING = ("list", "tuple", "sorted", "reversed")
_LOOPS = ("epochs", "steps", "enumerate")

REMEDIES = {
    "enumerate": "Leave it out: the loop gives its own counter, and run.step counts the steps of the whole run",
    "zip": "Index the other values by the loop's counter, as in rates[epoch], and take batches with loader.next()",
    "islice": "Leave the loop with `if i == n: break`",
    "list": "Loop over it directly: here it has run to its end before the first iteration begins",
    "comprehension": "Write it as a `for` statement that appends to a tracked list",
}


def _holds_loop(node: ast.AST, variables: dict[str, Any]) -> bool:
    for each in ast.walk(node):
        if isinstance(each, ast.Call) and getattr(each.func, "attr", None) in _LOOPS:
            return True
        if isinstance(each, ast.Name):
            value = variables.get(each.id)
            if isinstance(getattr(value, "__dict__", {}).get("iterable", value), Iterations):
                return True
    return False


def _remedy_key(name: str) -> str:
    return "list" if name in _DRAINING else name.removesuffix("_longest")


def find_wrapper(project: Project, scope: Scope) -> tuple[str, str] | None:
    """For a frame that is entering a loop: the wrapper's name, and what to do instead."""
    frame, variables = scope.frame, scope.variables
    assert frame is not None
    if frame.f_code.co_name in ("<listcomp>", "<dictcomp>", "<setcomp>"):
        return "comprehension", REMEDIES["comprehension"]
    tree = project.tree(frame.f_code, frame.f_globals)
    blocks = statements_at(tree.body, frame.f_lineno) if tree and isinstance(tree.body, list) else []
    if not blocks:
        return None
    statement = blocks[-1][0][blocks[-1][1]]
    head = statement.iter if isinstance(statement, ast.For) else statement
    unused = isinstance(statement, ast.For) and getattr(getattr(statement.target, "elts", [None])[0], "id", "") == "_"
    for node in ast.walk(head):
        name = None
        if isinstance(node, ast.Call) and any(_holds_loop(argument, variables) for argument in node.args):
            name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            name = None if name == "enumerate" and (unused or isinstance(node.func, ast.Attribute)) else name
        elif isinstance(node, ast.Name) and node is head:  # The wrapper was made on an earlier line.
            value = variables.get(node.id)
            kind = type(getattr(value, "__dict__", {}).get("iterable", value))
            name = next((name for name, known in _COUNTING.items() if kind is known), None)
        elif isinstance(node, ast.ListComp | ast.DictComp | ast.SetComp):
            name = "comprehension" if _holds_loop(node.generators[0].iter, variables) else None
        if name is not None and _remedy_key(name) in REMEDIES:
            return name, REMEDIES[_remedy_key(name)]
    return None
