"""Which variables a function may still read, by a classical pass over its bytecode."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType

NO_NEXT = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_EMPTY = {"empty", "empty_like", "new_empty"}
_RUN_AT_ONCE = ("<listcomp>", "<setcomp>", "<dictcomp>")


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def accesses(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """("LOAD" or "STORE", name) for each variable that an instruction touches, in order."""
    words = [word for word in instruction.opname.split("_") if word != "BORROW"]
    if words[1:2] in (["FAST"], ["DEREF"], ["NAME"], ["CLOSURE"]) and "CLEAR" not in words and words[0] != "IMPORT":
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        yield from zip(("STORE" if word == "DELETE" else word for word in words[::2]), names, strict=False)


def _reads_all(steps: list[dis.Instruction]) -> bool:
    """Whether these begin a call such as `locals()`. `vars(args)` is none."""
    if steps[0].opname not in ("LOAD_GLOBAL", "LOAD_NAME"):
        return False
    has_argument = any(each.opname.startswith("LOAD") for each in steps[1:])
    return steps[0].argval in ("locals", "globals", "eval", "exec") or (steps[0].argval == "vars" and not has_argument)


def _inner_reads(code: CodeType, inner: CodeType) -> set[str]:
    if code.co_flags & inspect.CO_OPTIMIZED:
        return set(inner.co_freevars)
    return {name for each in codes_in(inner) for name in each.co_names}


def _shared(code: CodeType) -> set[str]:
    """What another function may read at any time."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    lasting = (each for each in inner if any(part.co_name not in _RUN_AT_ONCE for part in codes_in(each)))
    return set(code.co_freevars).union(*(_inner_reads(code, each) for each in lasting))


@functools.lru_cache(maxsize=256)
def assigned(code: CodeType) -> frozenset[str]:
    touched = (access for each in dis.get_instructions(code) for access in accesses(each))
    return frozenset(
        {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *(n for a, n in touched if a == "STORE")}
    )


@functools.lru_cache(maxsize=256)
def _analysed(code: CodeType) -> dict[int, frozenset[str]]:
    """By an instruction's offset, what is live once it has run."""
    bytecode = dis.Bytecode(code)
    steps = list(bytecode)
    index = {each.offset: number for number, each in enumerate(steps)}
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    follows: list[list[int]] = []
    catches: list[list[int]] = []
    for number, each in enumerate(steps):
        goes_on = not each.opname.startswith(NO_NEXT) and number + 1 < len(steps)
        follows.append([number + 1] * goes_on + ([index[each.argval]] if each.opcode in dis.hasjrel else []))
        catches.append([index[entry.target] for entry in handlers if entry.start <= each.offset < entry.end])
    before, after = [frozenset[str]()] * len(steps), [frozenset[str]()] * len(steps)
    is_settled = False
    while not is_settled:
        is_settled = True
        for number in reversed(range(len(steps))):
            caught = frozenset[str]().union(*(before[each] for each in catches[number]))
            live = after[number] = caught.union(*(before[each] for each in follows[number]))
            for action, name in reversed(list(accesses(steps[number]))):
                live = live - {name} if action == "STORE" else live | {name}
            if _reads_all(steps[number : number + 3]):
                live |= assigned(code)
            if isinstance(steps[number].argval, CodeType):
                live |= _inner_reads(code, steps[number].argval)
            if (live := live | caught) != before[number]:
                before[number], is_settled = live, False
    return {each.offset: live for each, live in zip(steps, after, strict=True)}


@functools.lru_cache(maxsize=1024)
def live_at(code: CodeType, offset: int) -> frozenset[str]:
    """The variables that may be read, with the values that they have while the instruction at `offset` runs."""
    after = _analysed(code)
    return (after[max(each for each in after if each <= offset)] | _shared(code)) & assigned(code)


@functools.lru_cache(maxsize=1024)
def counted_around(code: CodeType, offset: int) -> frozenset[str]:
    """The variables of the `for` statements whose bodies hold an instruction."""
    steps, found = list(dis.get_instructions(code)), set[str]()
    heads = [n for n, each in enumerate(steps) if each.opname == "FOR_ITER" and each.offset < offset < each.argval]
    for head in heads:
        for step in itertools.takewhile(lambda each: each.opname.startswith(("STORE", "UNPACK")), steps[head + 1 :]):
            found.update(name for action, name in accesses(step) if action == "STORE")
    return frozenset(found)


def left_empty(code: CodeType) -> set[str]:
    """The variables and attributes that a statement sets which calls `empty`, `empty_like` or `new_empty`."""
    found, is_empty = set(), False
    for each in dis.get_instructions(code) if _EMPTY.intersection(code.co_names) else ():
        if each.opname.startswith("STORE") and is_empty:
            found.add(each.argval if isinstance(each.argval, str) else (each.argval or ("",))[0])
        is_empty = (is_empty and not each.opname.startswith(("STORE", "POP_TOP"))) or each.argval in list(_EMPTY)
    return found
