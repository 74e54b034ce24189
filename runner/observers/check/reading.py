"""Which slots the code reads again, from a loop's next iteration to the end of the experiment."""

import ast
import sys
import types
from dataclasses import dataclass, field
from typing import Any, cast

from runner.observers.check.expressions import Expressions, Place
from runner.observers.check.scopes import Scope, statements_at
from runner.observers.check.snapshot import Snapshot
from runner.observers.check.uses import CLOCK, UNKNOWN, VARIES, Read, Uses, Value, Written
from runner.state import kinds

_DEEPEST, _MOST_STATEMENTS, _UNROLLED = 8, 3000, 8


@dataclass
class _Jumps:
    """What was written on each path that left a block early."""

    loop: list[Written | None] = field(default_factory=list)
    returns: list[Written | None] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    """What was returned."""


def read_on(snapshot: Snapshot, lines: dict[str, int], loop: str) -> Uses:
    """`lines` has each open frame's line, by scope. The loop's `for` statement is in the scope `loop`."""
    clocked: set[Any] = set()
    for _ in range(2):  # The second time knows which slots hold times before it meets the code that sets them.
        uses = Uses(snapshot)
        uses.clocked, reader, inside = clocked, _Reader(snapshot, uses), True
        for scope in (scope for scope in reversed(snapshot.frames) if scope.key in lines):
            reader.go_on(scope, lines[scope.key], inside)
            inside = inside and scope.key != loop
        if not clocked:
            break
    return uses


class _Reader(Expressions):
    def __init__(self, snapshot: Snapshot, uses: Uses) -> None:
        super().__init__(snapshot, uses)
        self._calls: list[types.CodeType] = []
        self._count = 0
        self._under: dict[str, Written] = {}
        """For each condition's text, what has been written where it holds."""
        self._at_last: Written = {}
        self._in_the_loop = False

    def go_on(self, scope: Scope, line: int, at_the_loop: bool) -> None:
        """Reads a frame's code from where it stands."""
        assert scope.frame is not None
        code, names = scope.frame.f_code, scope.frame.f_globals
        tree, place, jumps = self.snapshot.project.tree(code, names), Place(scope.key, code, names, scope), _Jumps()
        blocks = statements_at(tree.body, line) if tree and isinstance(tree.body, list) else []
        for depth, (block, index) in reversed(list(enumerate(blocks))):
            statement, innermost = block[index], depth == len(blocks) - 1
            if innermost and at_the_loop and isinstance(statement, ast.For):
                self._in_the_loop = True
                self._rounds(statement, [Value(UNKNOWN, VARIES)], place, jumps)
                self.uses.written, self._in_the_loop = self._at_last | self.uses.written, False
                self._block(statement.orelse, place, jumps)
            elif isinstance(statement, ast.For | ast.While):
                with self.uses.perhaps():
                    self._rounds(statement, [Value(UNKNOWN, VARIES)], place, jumps)
            elif innermost:
                self._block([statement], place, jumps)
            self._block(block[index + 1 :], place, jumps)
        for value in jumps.values:
            self.use(value)

    def enter(self, function: types.FunctionType, arguments: list[Value], named: dict[str, Value]) -> Value | None:
        code, uses = function.__code__, self.uses
        tree = self.snapshot.project.tree(code, function.__globals__)
        if not isinstance(tree, ast.FunctionDef | ast.Lambda) or code in self._calls:
            return None
        if len(self._calls) >= _DEEPEST or self._count > _MOST_STATEMENTS:
            return None
        self._count += 1
        place, jumps = Place(("call", self._count), code, function.__globals__, function=function), _Jumps()
        positional = code.co_varnames[: code.co_argcount]
        known = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
        given = {name: Value(item) for name, item in (defaults | (function.__kwdefaults__ or {})).items()}
        given |= dict(zip(positional, arguments, strict=False)) | named
        for value in (*arguments[len(positional) :], *(given[name] for name in given if name not in known)):
            self.use(value)
        uses.written |= {(place.key, name): value for name, value in given.items()}
        # A meter that is given one time is all about time. A step that is given a time among others is not.
        timed = [value.taint & CLOCK for value in (*arguments[1:], *named.values())]
        outer, uses.timing = (uses.timing, self._under), uses.timing or timed == [CLOCK]
        self._calls.append(code)
        self._under = {}
        ended = self._block([ast.Return(tree.body)] if isinstance(tree, ast.Lambda) else tree.body, place, jumps)
        self._calls.pop()
        uses.timing, self._under = outer
        written = uses.join([uses.written if ended else None, *jumps.returns]) or uses.written
        uses.written = {slot: value for slot, value in written.items() if slot[0] != place.key}
        if len(jumps.values) == 1:
            return jumps.values[0]
        return Value(UNKNOWN, self._taint_of(jumps.values, {}))

    def _block(self, block: list[ast.stmt], place: Place, jumps: _Jumps) -> bool:
        """Says whether any path reaches its end."""
        self._count += len(block)
        return all(self._statement(statement, place, jumps) for statement in block)

    def _statement(self, node: ast.stmt, place: Place, jumps: _Jumps) -> bool:
        match node:
            case ast.Assign() | ast.AnnAssign(value=ast.expr()):
                for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
                    self._assignment(target, node.value, place)  # type: ignore[arg-type]
            case ast.AugAssign(target, _, value):
                self._accumulation(target, value, place)
            case ast.If():
                return self._branches(node, place, jumps)
            case ast.For() | ast.While():
                self._rounds(
                    node, self._items(node.iter, place) if isinstance(node, ast.For) else [Value()], place, jumps
                )
                self._block(node.orelse, place, jumps)
            case ast.With(items, body):
                return self._with(items, body, place, jumps)
            case ast.Try():
                return self._try(node, place, jumps)
            case ast.Return(value):
                jumps.values += [self.evaluate(value, place)] if value else []
                jumps.returns.append(dict(self.uses.written))
                return False
            case ast.Break() | ast.Continue():
                jumps.loop.append(dict(self.uses.written))
                return False
            case ast.Import(aliases):
                for alias in aliases:
                    name = alias.name if alias.asname else alias.name.partition(".")[0]
                    self.assign(ast.Name(alias.asname or name), Value(sys.modules.get(name, UNKNOWN)), place)
            case ast.FunctionDef(name, _, body):
                before = set(place.temporary)
                stored = (
                    each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
                )
                place.temporary |= {each.id for each in stored} | {
                    a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg)
                }
                with self.uses.perhaps():
                    self._block(body, place, _Jumps())
                place.temporary = before
                self.assign(ast.Name(name), Value(), place)
            case ast.Match(subject, cases):
                self.used(subject, place)
                paths = [self._path(case.body, place, jumps) for case in cases]
                self.uses.written = self.uses.join(paths) or self.uses.written
            case ast.Expr(value):
                self.evaluate(value, place)
            case ast.Raise() | ast.Assert():
                self.evaluate(node, place)
                return isinstance(node, ast.Assert)
        return True

    def _assignment(self, target: ast.expr, source: ast.expr, place: Place) -> None:
        pairs = [(target, source)]
        if isinstance(target, ast.Tuple) and isinstance(source, ast.Tuple) and len(target.elts) == len(source.elts):
            pairs = list(zip(target.elts, source.elts, strict=True))
        since, values = len(self.uses.reads), [self.evaluate(each, place) for _, each in pairs]
        for (target, source), value in zip(pairs, values, strict=True):
            if (slot := self.assign(target, value, place)) is None:
                continue
            if len(pairs) == 1 and slot[1]:
                self.uses.reclassify(since, Read.OWN, only=slot)
            elif not slot[1] and any(each[0] == slot[0] for each, _ in self.uses.reads[since:]):
                self.uses.reads.append((slot, Read.PLAIN))  # A table that builds on itself is no cache.
            leaf = self.snapshot.leaves.get(slot)
            if leaf and self._in_the_loop and id(leaf.value) in self.snapshot.saved.ids and kinds.has_state(leaf.value):
                made = isinstance(source, ast.Call) and isinstance(self.evaluate(source.func, place).live, type)
                self.uses.replaced |= {slot: source.lineno} if made and slot[1] else {}

    def _accumulation(self, target: ast.expr, source: ast.expr, place: Place) -> None:
        taint, (slot, surely) = self.used(source, place), self.slot_of(target, place)
        since, before = len(self.uses.reads), self.evaluate(target, place)
        if slot is not None:
            self.uses.reclassify(since, Read.OWN if slot[1] else Read.PLAIN, only=slot)
        if isinstance(before.live, (list, set, dict, *kinds.ARRAYS)):  # It changes in place.
            self.uses.read_all(before.live, Read.OWN)
            self.uses.write((id(before.live), ""), Value(UNKNOWN, taint), surely=False)
        elif slot is not None:
            self.uses.write(slot, Value(UNKNOWN, taint | before.taint | VARIES), surely and slot in self.uses.written)

    def _path(self, block: list[ast.stmt], place: Place, jumps: _Jumps, known: Written | None = None) -> Written | None:
        before = self.uses.written
        self.uses.written = (known or {}) | before
        reached, after, self.uses.written = self._block(block, place, jumps), self.uses.written, before
        return after if reached else None

    def _branches(self, node: ast.If, place: Place, jumps: _Jumps) -> bool:
        since, text = len(self.uses.reads), ast.dump(node.test)
        self.used(node.test, place)
        if self.uses.clocked and self._only_times([*node.body, *node.orelse], place):
            self.uses.reclassify(since, Read.RATE)
        then = self._path(node.body, place, jumps, self._under.get(text))
        otherwise = self._path(node.orelse, place, jumps)
        self._under[text] = then or {}
        self._note_cache(node.test, then or {}, place)
        # `if step % 100 == 0 or step == last:` holds in the iteration that a resume repeats.
        if self._in_the_loop and isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.Or):
            self._at_last |= then or {}
        joined = self.uses.join([then, otherwise])
        self.uses.written = self.uses.written if joined is None else joined
        return joined is not None

    def _only_times(self, block: list[ast.stmt], place: Place) -> bool:
        """Whether it does nothing but set variables that come from a clock."""
        targets = (each.targets[0] if isinstance(each, ast.Assign) else getattr(each, "target", None) for each in block)
        return all(
            isinstance(each, ast.Name) and self.variable(each.id, place)[0] in self.uses.clocked for each in targets
        )

    def _note_cache(self, test: ast.expr, written: Written, place: Place) -> None:
        """`if key not in table:` and `if table is None:`, where what is then built is always the same."""
        match test:
            case ast.Compare(_, [ast.In() | ast.NotIn()], [right]):
                if isinstance(live := self.evaluate(right, place).live, dict):
                    self.uses.caches.add((id(live), ""))
            case ast.Compare(left, [ast.Is()], [ast.Constant(None)]):
                slot = self.slot_of(left, place)[0]
                if slot is not None and slot[1] and slot in written and not written[slot].taint & VARIES:
                    self.uses.caches.add(slot)
            case ast.BoolOp(ast.Or(), [first, *_]):
                self._note_cache(first, written, place)

    def _items(self, source: ast.expr, place: Place) -> list[Value]:
        """Each item of a short container of objects, such as callbacks or meters, or one that stands for all."""
        if isinstance(source, ast.Tuple | ast.List) and 0 < len(source.elts) <= _UNROLLED:
            return [self.evaluate(each, place) for each in source.elts]
        is_view = isinstance(source, ast.Call) and getattr(source.func, "attr", "") == "values" and not source.args
        value = self.evaluate(cast(Any, source).func.value if is_view else source, place)
        live = value.live
        if isinstance(live, dict if is_view else list | tuple) and 0 < len(live) <= _UNROLLED:
            self.uses.read((id(live), ""))
            return [self.item(value, Value(key)) for key in (list(live) if is_view else range(len(live)))]
        return [Value(UNKNOWN, self.use(value) | VARIES)]

    def _rounds(self, node: ast.For | ast.While, items: list[Value], place: Place, jumps: _Jumps) -> None:
        """A loop is taken to run at least once, as the code below it mostly assumes."""
        for item in items:
            inner = _Jumps(returns=jumps.returns, values=jumps.values)
            if isinstance(node, ast.For):
                self.assign(node.target, item, place)
            else:
                self.used(node.test, place)
            ended = self._path(node.body, place, inner)
            self.uses.written = self.uses.join([ended, *inner.loop]) or self.uses.written

    def _with(self, items: list[ast.withitem], body: list[ast.stmt], place: Place, jumps: _Jumps) -> bool:
        managers = [self.evaluate(item.context_expr, place) for item in items]
        for item, manager in zip(items, managers, strict=True):
            entered = self.apply(self.attribute(manager, "__enter__"), [], {})
            if item.optional_vars:
                self.assign(item.optional_vars, entered, place)
        reached = self._block(body, place, jumps)
        for manager in managers:
            self.apply(self.attribute(manager, "__exit__"), [Value()] * 3, {})
        return reached

    def _try(self, node: ast.Try, place: Place, jumps: _Jumps) -> bool:
        paths = [self._path([*node.body, *node.orelse], place, jumps)]
        for handler in node.handlers:
            paths.append(self._path(handler.body, place, jumps))
            stores = (
                each
                for each in ast.walk(handler)
                if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store)
            )
            for store in stores if getattr(handler.type, "id", None) == "KeyError" else ():
                self.uses.caches.add((id(self.evaluate(store.value, place).live), ""))
        joined = self.uses.join(paths)
        self.uses.written = self.uses.written if joined is None else joined
        return self._block(node.finalbody, place, jumps) and joined is not None
