"""`python -m runner gpus`: the visible cards, who is on them, and the one that `device=auto` would take."""

import argparse
import contextlib
import dataclasses
import sys
from importlib import metadata
from typing import Any

from runner.device import nvml
from runner.device.choice import least_loaded
from runner.device.claims import Claims
from runner.results.tables import print_json, print_table


def _describe(cards: list[nvml.Card]) -> list[dict[str, Any]]:
    with contextlib.closing(Claims()) as claims:
        claimed_by = {card.uuid: claims.pids(card.uuid) for card in cards}
    choice = least_loaded(cards, {uuid: len(pids) for uuid, pids in claimed_by.items()})
    rows = []
    for card in cards:
        row = dataclasses.asdict(card)
        if card.processes is not None:
            row["processes"] = [process | nvml.owner(process["pid"]) for process in row["processes"]]
        row["claims"] = [{"pid": pid, **nvml.owner(pid)} for pid in claimed_by[card.uuid]]
        rows.append(row | {"auto": card is choice})
    return rows


def _gib(size: int | None) -> str:
    return "?" if size is None else f"{size / nvml.GIB:.1f}"


def _print_cards(rows: list[dict[str, Any]]) -> None:
    print_table(
        ["gpu", "name", "uuid", "used GiB", "free GiB", "busy", "processes", "claims"],
        [
            [
                row["index"],
                row["name"] + ("" if row["mode"] == "shared" else f" ({row['mode']})"),
                row["uuid"][:12],
                _gib(row["used"]),
                _gib(row["free"]),
                "?" if row["utilization"] is None else f"{row['utilization']}%",
                "?" if row["processes"] is None else len(row["processes"]),
                len(row["claims"]),
            ]
            for row in rows
        ],
    )


def _print_processes(rows: list[dict[str, Any]]) -> None:
    lines = []
    for row in rows:
        claimed = {claim["pid"]: claim for claim in row["claims"]}
        running = {process["pid"]: process for process in row["processes"] or ()}
        for pid, process in (claimed | running).items():
            memory = _gib(process["memory"]) if pid in running else None
            claim = "yes" if pid in claimed else "no"
            lines.append([row["index"], pid, process["user"], process["name"], memory, claim])
    if lines:
        print()
        print_table(["gpu", "pid", "user", "name", "GiB", "claim"], lines)


def _print_choice(rows: list[dict[str, Any]]) -> None:
    choice = next((f"take cuda:{row['index']}" for row in rows if row["auto"]), "find no card open to it")
    caveat = ""
    with contextlib.suppress(metadata.PackageNotFoundError):
        if (version := metadata.version("torch")).endswith("+cpu"):  # Importing torch would take seconds.
            caveat = f", but torch {version} was built without CUDA, so it takes the CPU"
    print(f"\ndevice=auto would {choice}{caveat}.")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m runner gpus", description="List the visible GPUs, their load, processes and claims."
    )
    parser.add_argument("--json", action="store_true", help="print a list with an object for each card")
    arguments = parser.parse_args(argv)
    try:
        cards, problem = nvml.cards(), nvml.why_none()
    except nvml.NvmlError as error:
        cards, problem = [], str(error)
    rows = _describe(cards) if cards else []
    if not rows:
        print(f"No GPUs: {problem}.", file=sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        print_json(rows)
    elif rows:
        _print_cards(rows)
        _print_processes(rows)
        _print_choice(rows)
    return 0
