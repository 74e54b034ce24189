"""For a function that starts this command again as its other ranks, as Lightning's does."""

import contextlib
import json
import os
from pathlib import Path

from hydra.core.utils import env_override

_LEADER = "RUNNER_LEADER"


def leading(folder: Path) -> contextlib.AbstractContextManager[None]:
    return env_override({_LEADER: json.dumps({"folder": str(folder), "local_rank": os.environ.get("LOCAL_RANK")})})


def followed_run() -> Path | None:
    """The run whose function has started this process."""
    leader = json.loads(os.environ.get(_LEADER, "{}"))
    is_rank = leader and os.environ.get("LOCAL_RANK", "0") not in ("0", leader["local_rank"])
    return Path(leader["folder"]) if is_rank else None
