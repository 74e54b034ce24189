"""Library objects that are neither plain nor have a state dict: OmegaConf's configs and pandas' tables."""

import sys
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

_HASHED_ROWS = 100_000


def is_config(value: Any) -> bool:
    """Whether it is one that the experiment can change."""
    return isinstance(value, DictConfig) and not OmegaConf.is_readonly(value)


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, "DataFrame", ()))


def is_known(value: Any) -> bool:
    return is_table(value) or (OmegaConf.is_config(value) and not OmegaConf.is_readonly(value))


def summary(value: Any) -> Any:
    """Changes when the value does."""
    if not is_table(value):
        return OmegaConf.to_container(value)
    rows = value.iloc[:: len(value) // _HASHED_ROWS + 1]
    try:
        hashes = sys.modules["pandas"].util.hash_pandas_object(rows)
    except TypeError:  # A cell holds a list.
        hashes = sys.modules["pandas"].util.hash_pandas_object(rows.astype(str))
    return list(map(str, value.columns)), len(value), int(hashes.sum())


def export(value: Any) -> dict[str, Any]:
    if not is_table(value):
        return {"config": OmegaConf.to_container(value)}
    columns = [value.iloc[:, number] for number in range(value.shape[1])]
    return {
        "columns": list(value.columns),
        "index": list(value.index) if value.index.dtype == object else np.array(value.index),
        "names": list(value.index.names),
        "data": [np.array(column) for column in columns],
        "types": [str(column.dtype) for column in columns],
    }


def load(live: Any, state: dict[str, Any]) -> Any:
    """Into `live`, or into a new one if that is none."""
    if "config" in state:
        for key in [key for key in live if key not in state["config"]] if is_config(live) else ():
            del live[key]
        live.merge_with(state["config"])
        return live
    pandas = sys.modules.get("pandas")
    if pandas is None:
        raise TypeError("it holds a DataFrame, and the code above the loop does not import pandas")
    pairs = zip(state["data"], state["types"], strict=True)
    table = pandas.DataFrame({number: pandas.Series(data, dtype=kind) for number, (data, kind) in enumerate(pairs)})
    table.columns, table.index = state["columns"], pandas.Index(state["index"])
    table.index.names = state["names"]
    if not is_table(live):
        return table
    pandas.DataFrame.__init__(live, table)
    return live
