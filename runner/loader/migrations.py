"""A loader's state as an earlier release saved it, in today's form. No other module here knows those releases."""

from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator

from runner.inexact import inexact
from runner.loader.encode import encode, to_stored
from runner.loader.generators import is_own
from runner.loader.indexed.source import IndexedSource
from runner.loader.order import with_own_seed
from runner.loader.plain import PlainSource
from runner.loader.source import BatchSource, Request
from runner.loader.streams.copies import parts
from runner.loader.streams.in_place import PassNotes
from runner.loader.streams.lane import position
from runner.loader.streams.libraries import libraries_of
from runner.loader.streams.source import StreamSource
from runner.position import Position

State = dict[str, Any]


def birth(state: State, today: Position) -> Position:
    """Where the loader was made. Format 1 did not say."""
    return state.get("born", today)  # type: ignore[no-any-return]


def upgraded(state: State, request: Request, source: BatchSource) -> State:
    """Marks the run if this loader now gives other batches than that release would."""
    if "format" in state:  # Formats 1 and 2 did not say.
        return state
    state = {"looped": [], "edited": [], "first_length": -1, **state}
    for reason in _changes(request, source, state["source"]):
        inexact(reason)
    state["source"] = _source_state(state["source"], state, request, source)
    if "sources" in state:
        state["sources"] = [_source_state(each, state, request, source) for each in state["sources"]]
    return state


def _source_state(old: Any, loader: State, request: Request, source: BatchSource) -> Any:
    if isinstance(source, IndexedSource):
        return {number: (*drawn, None) if isinstance(drawn, tuple) else drawn for number, drawn in old.items()}
    if isinstance(source, PlainSource):
        return {"workers": source.workers, "orders": {}} | old
    if not isinstance(source, StreamSource):
        return old
    place = f"The loader {request.name!r} now"
    inexact_on = {
        "shared tail": f"{place} shares the last rows of a pass, which an earlier release left out",
        "shared longer parts": f"{place} shares the longer parts of its stream, which an earlier release cut",
        "filled microbatches": f"{place} fills the microbatches that an earlier release left without rows",
    }
    return {"whole": [], "inexact_on": inexact_on} | (old if "settings" in old else _one_lane(old, loader, request))


def _one_lane(old: State, loader: State, request: Request) -> State:
    """A stream without lanes kept its `first` and `last` batch, each with a digest and the stream's state before it."""
    places = [place for place in (loader["position"], *loader["looped"]) if place and place[1]]
    passes = {number: {0: position(taken)} for number, taken, *_ in places}
    notes = {number: PassNotes() for number in passes}
    if "pass" in old:
        number, first, last = old["pass"], old["first"], old["last"]
        ended = bool(old.get("ended", loader["pass_ended"]))
        may_hold_tail = ended and request.world_size > 1  # Rows of the next chunk.
        checks = [None if may_hold_tail and each["index"] == last["index"] else each["check"] for each in (first, last)]
        lane = position(last["index"] + 1, check=checks[1]) | {"chunks": last["index"] + 1, "whole": False}
        if last["index"] and checks[1] is not None:
            lane |= {"anchor": last["index"], "stream": _stored(last["state"]), "buffer": to_stored([])}
        epochs = old.get("epochs") or {"set": [], "counted": []}
        by_library = {"OwnEpochs": epochs["set"], "HuggingFace": epochs["set"], "WebDataset": epochs["counted"]}
        passes[number] = {0: lane}
        notes[number] = PassNotes(by_library, _stored(first["state"]), checks[0], checks[1], ended)
    way = old.get("way") if old.get("way") in ("turns", "own") else "unchecked"  # Format 1 always took turns.
    return {
        "settings": [0, 0],
        "passes": passes,
        "notes": {number: vars(each) for number, each in notes.items()},
        "latest": old.get("pass"),
        "way": way if request.world_size > 1 else "turns",
        "together": old.get("together", False),
    }


def _stored(state: Any) -> State | None:
    return None if state is None else to_stored([encode(state)])


def _changes(request: Request, source: BatchSource, old: Any) -> list[str]:
    if isinstance(source, IndexedSource | StreamSource) and not isinstance(get_bit_generator(), np.random.MT19937):
        return [f"Loader {request.name!r} now drops NumPy's cached gaussian for each batch, unlike an earlier release."]
    if isinstance(source, StreamSource):
        return _changes_to_a_stream(request, old)
    rules = {}
    if isinstance(source, IndexedSource | PlainSource):
        samplers = map(request.options.get, ("sampler", "batch_sampler"))
        rules["shuffles its sampler by the run's seed"] = any(with_own_seed(each, request.seed) for each in samplers)
    if isinstance(source, IndexedSource):
        rules["reads all of each rank's own share"] = source.has_own_share()
        rules["seeds its dataset's own generators for each batch"] = source.has_generators()
    changed = (rule for rule, applies in rules.items() if applies)
    return [f"Loader {request.name!r} now {rule}, unlike in the release that saved the run." for rule in changed]


def _holds_numpys_generator(stream: Any) -> bool:
    return any(isinstance(each, np.random.RandomState) and not is_own(each) for each in parts(stream))


def _changes_to_a_stream(request: Request, old: State) -> list[str]:
    lanes, buffer, *_ = old.get("settings", (0, 0))
    libraries: dict[str, Any] = {type(each).__name__: each for each in libraries_of(request.dataset)}
    hugging_face, web = libraries.get("HuggingFace"), libraries.get("WebDataset")
    is_split = lanes > 1 or (hugging_face and hugging_face.splits_by_rank())
    is_whole = lanes > 1 and any(each.why_whole(lanes) for each in libraries.values())
    rules = {
        "the run's seed now counts in its order of shards": hugging_face and (buffer or hugging_face.shuffles()),
        "it now counts rows as it does when read alone": hugging_face and is_split and hugging_face.counts_rows(),
        "it now gives the rows that it gives without lanes": is_whole,
        "each repeat now has a new order": lanes and web and web.shuffles_and_repeats(),
        "its lanes now draw from np.random, and not from a copy": lanes and _holds_numpys_generator(request.dataset),
        "that took the ranks' streams for the same one": old.get("way") == "unsure",
    }
    changed = [rule for rule, applies in rules.items() if applies][:1]
    return [f"The stream of loader {request.name!r} was saved by an earlier release, and {rule}" for rule in changed]
