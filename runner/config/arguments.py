"""The command line as people type it, put the way Hydra needs it."""

import argparse
import os
import re

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from runner.errors import RunnerError

_PLAIN = re.compile(r"[\w./+-]*", re.ASCII)


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def quote(text: str) -> str:
    """`text` as one string of Hydra's override grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), text) + "'"


def value_of(override: str) -> object:
    return OverridesParser.create().parse_override(override).value()


def _is_readable(override: str) -> bool:
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return True


def _mend(override: str, multirun: bool) -> str:
    """Changes only what Hydra would refuse, and the name of a folder that it would take for a sweep."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise RunnerError(
            f"{override!r} is not an override. Write key=value, with no space around the = sign.\n"
            "  An experiment is chosen with +exp=NAME."
        )
    if key_of(key) == "exp":
        value = re.sub(r"^(\./)?configs/exp/|\.ya?ml$", "", value)
    if _PLAIN.fullmatch(value) or value.startswith(("'", '"', "[", "{")):
        return key + equals + value
    # A run's folder has = and , in its name, and people paste it without quotes.
    is_path = "/" in value and "${" not in value
    if is_path and "," in value and os.path.exists(os.path.expanduser(re.sub(r"@\d+$", "", value))):
        return f"{key}={quote(value)}"
    if _is_readable(f"{key}={value}"):
        return f"{key}={value}"
    if re.fullmatch(r"(range|choice|interval|glob|sort|shuffle|tag|int|float)\(.*", value):
        return f"{key}={value}"  # Hydra's message about its own function is the useful one.
    parts = value.split(",") if multirun and "${" not in value else [value]
    return f"{key}=" + ",".join(part if _PLAIN.fullmatch(part) else quote(part) for part in parts)


def read_arguments(argv: list[str], program: str, adopted: bool) -> tuple[list[str], list[str], argparse.Namespace]:
    """Hydra's flags, the mended overrides, and the flags as parsed. Flags may stand anywhere."""
    parser = get_args_parser()
    parser.prog = program
    parser.usage = f"%(prog)s [-m]{'' if adopted else ' +exp=NAME'} [key=value ...]   (see --help)"
    parsed = parser.parse_intermixed_args(argv)
    flags = list(argv)
    for override in parsed.overrides:
        flags.remove(override)
    multirun = parsed.multirun or "hydra.mode=MULTIRUN" in parsed.overrides

    def is_ours(override: str) -> bool:
        return not parsed.shell_completion and (not adopted or key_of(override).startswith("runner."))

    return flags, [_mend(each, multirun) if is_ours(each) else each for each in parsed.overrides], parsed
