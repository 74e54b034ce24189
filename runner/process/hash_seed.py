"""A set of strings has another order in each process, unless Python starts with a fixed hash seed."""

import os
import sys


def fix_hash_seed() -> None:
    """Starts this command again with one. Not so under a debugger, or a tool that has run the program as its own."""
    main, given = sys.modules["__main__"], sys.orig_argv[1:]
    if "PYTHONHASHSEED" in os.environ or sys.gettrace() is not None or "pydevd" in sys.modules:
        return
    first = next((index for index, each in enumerate(given) if each == "-m" or each.endswith(".py")), None)
    if first is None:
        return
    if given[first] == "-m":
        if main.__spec__ is None or given[first + 1] != main.__spec__.name.removesuffix(".__main__"):
            return
    elif (path := str(main.__file__)).endswith(given[first]):
        os.chdir(path.removesuffix(given[first]) or ".")  # The script may have left the folder that it started in.
    else:
        return
    os.execve(sys.executable, [sys.executable, *given], os.environ | {"PYTHONHASHSEED": "0"})
