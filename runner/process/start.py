"""When and where this process started, and starting it again from there."""

import contextlib
import os
import sys
import time

_IMPORTED_IN = "."
with contextlib.suppress(FileNotFoundError):  # A notebook whose folder was deleted can still read runs.
    _IMPORTED_IN = os.getcwd()


def started_at() -> float:
    """To a hundredth of a second, and never later than it was."""
    import psutil

    created: float = psutil.Process().create_time()
    if sys.platform == "linux":  # That counts from a boot time which is cut to whole seconds.
        created += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return created


def _program() -> list[str] | None:
    """`[file]` or `["-m", module]` as it was typed, unless a tool has run the program as its own."""
    main, given = sys.modules["__main__"], sys.orig_argv[1:]
    first = next((index for index, each in enumerate(given) if each == "-m" or each.endswith(".py")), None)
    if first is None:
        return None
    if given[first] == "-m":
        is_main = main.__spec__ is not None and given[first + 1] == main.__spec__.name.removesuffix(".__main__")
        return given[first : first + 2] if is_main else None
    return [given[first]] if str(getattr(main, "__file__", "")).endswith(given[first]) else None


def starting_folder() -> str:
    """The one that the command was given in. A script may have left it, even before it imported the runner."""
    match _program():
        case [file] if not os.path.isabs(file):
            return str(sys.modules["__main__"].__file__).removesuffix(file) or _IMPORTED_IN
    return _IMPORTED_IN


def fix_hash_seed() -> None:
    """A set of strings has another order in each process, unless Python starts with a fixed hash seed.

    So this starts the command again with one, except under a debugger.
    """
    if "PYTHONHASHSEED" in os.environ or sys.gettrace() is not None or "pydevd" in sys.modules or not _program():
        return
    os.chdir(starting_folder())
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})
