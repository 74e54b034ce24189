"""What a `checkpoints/` folder holds. Imports no torch."""

from pathlib import Path

from runner.directory.names import STEP_FILE, listing


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.pt"


def saved_steps(folder: Path) -> list[int]:
    """Newest first."""
    return sorted((int(match[1]) for match in map(STEP_FILE.fullmatch, listing(folder)) if match), reverse=True)
