"""Whether a monitor that is not logged looks like a misspelling."""

from collections.abc import Collection

from runner.errors import closest


def is_misspelt(monitor: str, names: Collection[str]) -> bool:
    """Whether one of `names` is nearly the monitor, or it with the last word cut short or spelt out."""
    pairs = (sorted((monitor, name), key=len) for name in names)
    lengthened = any(long.startswith(short) and long[len(short) :].isalpha() for short, long in pairs if len(short) > 2)
    return lengthened or closest(monitor, names, 0.8) is not None
