"""The `checkpoint/storage` group: how one checkpoint is written to its path."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

from runner.config.secrets import Secrets, reveal

Payload = dict[str, Any]


class Storage(Protocol):
    """The runner chooses the paths, and takes a checkpoint to be there once its path exists, as a file or a folder."""

    def write(self, path: Path, payload: Payload) -> None:
        """Makes or replaces `path`, whole or not at all. Called on rank 0, from a background thread."""

    def read(self, path: Path) -> Payload:
        """What was written, with its tensors on the CPU. Raises `DamagedError` for any other content.

        An `OSError` is no damage. Let it through: it is retried, and then the command is refused.
        """

    def check(self, path: Path) -> None:
        """Raises `DamagedError` where `read` would."""

    def delete(self, path: Path) -> None: ...


class WeightsSource(NamedTuple):
    """What `init_from` names."""

    path: Path
    custom_storage: str | None = None
    """The `_target_` of the storage that wrote it, unless that is `SingleFile`."""
    same_storage: bool = False
    """Whether the new run has that storage too."""


class SingleFile:
    """One `torch.save` archive with a checksum. torch is imported late: a config is checked without it."""

    def write(self, path: Path, payload: Payload) -> None:
        from runner.checkpoint import archive

        archive.write(path, payload)

    def read(self, path: Path) -> Payload:
        from runner.checkpoint import archive

        payload: Payload = archive.read(path)
        return payload

    def check(self, path: Path) -> None:
        from runner.checkpoint import archive

        archive.check(path)

    def delete(self, path: Path) -> None:
        path.unlink()


class Hiding:
    """Another storage, with a mask for each secret in the state's text. Reading puts today's secrets in."""

    def __init__(self, storage: Storage, secrets: Secrets) -> None:
        self._storage, self._secrets = storage, secrets
        self.check, self.delete = storage.check, storage.delete

    def write(self, path: Path, payload: Payload) -> None:
        self._storage.write(path, self._secrets.hide(payload))

    def read(self, path: Path) -> Payload:
        return reveal(self._storage.read(path))  # type: ignore[no-any-return]
