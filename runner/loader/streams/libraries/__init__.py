"""The libraries that make streams. For another one, add a file with a `Library`, and its row in `_LIBRARIES`."""

import pkgutil
import sys
from typing import Any

from runner.loader.streams.copies import parts
from runner.loader.streams.libraries.library import Library, OwnEpochs
from runner.state.graph.outside import is_from

_LIBRARIES = {"datasets.iterable_dataset": "hugging_face:HuggingFace", "webdataset": "web_dataset:WebDataset"}
"""By the module whose classes mark a stream as the library's. The file is imported only for such a stream."""
PACKAGES = {module.partition(".")[0] for module in _LIBRARIES}


def libraries_of(stream: Any) -> list[Library]:
    """Those that have made the stream, or something that it holds."""
    loaded = [name for name in _LIBRARIES if name in sys.modules]
    modules = {base.__module__ for cls in set(map(type, parts(stream) if loaded else ())) for base in cls.__mro__}
    used = [name for name in loaded if any(is_from(module, (name,)) for module in modules)]
    found = [pkgutil.resolve_name(f"{__name__}.{_LIBRARIES[name]}")(stream) for name in used]
    if hasattr(stream, "set_epoch") and not any(each.owns_set_epoch() for each in found):
        return [OwnEpochs(stream), *found]
    return found
