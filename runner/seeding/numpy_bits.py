"""The bit generator of `np.random` in a run: NumPy's default one, which can be set aside in a microsecond.

`set_bit_generator` does that, but drops the second of the two gaussians that `randn` makes at once. Only `get_state`
tells of that one, and it takes a tenth of a small model's step to copy the generator's words as well.
"""

from threading import get_ident
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_state: Any = vars(np.random.MT19937)["state"]
_NO_WORDS = {"bit_generator": "MT19937", "state": None}


class MT19937(np.random.MT19937):
    """It gives the same numbers. A state holds its class's name, so that is NumPy's too."""

    _asker: int | None = None
    """The thread that wants only the gaussian."""

    @property
    def state(self) -> Any:
        return dict(_NO_WORDS) if self._asker == get_ident() else _state.__get__(self)

    @state.setter
    def state(self, value: Any) -> None:
        if not (isinstance(value, dict) and value.get("state", value) is None):
            _state.__set__(self, value)

    def cached_gaussian(self) -> float | None:
        """While this is the global generator."""
        try:
            self._asker = get_ident()
            state: Any = np.random.get_state(legacy=False)
        finally:
            self._asker = None
        return state["gauss"] if state["has_gauss"] else None

    def cache_gaussian(self, gaussian: float) -> None:
        np.random.set_state(_NO_WORDS | {"has_gauss": 1, "gauss": gaussian})  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        """A copy, such as one in a pickled model, is NumPy's own."""
        plain = np.random.MT19937(0)
        plain.state = self.state
        return plain.__reduce__()


def install() -> None:
    """`np.random` goes on from where it was. A bit generator of another kind is the user's choice, and stays."""
    if type(get_bit_generator()) is np.random.MT19937:
        state = np.random.get_state()
        set_bit_generator(MT19937(0))
        np.random.set_state(state)
