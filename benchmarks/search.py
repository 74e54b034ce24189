"""A search on Fashion-MNIST, against running all of its trials to the end, and against Optuna's Hyperband pruner.

Also what it costs to pause and promote a trial of `foo`. It needs Debian's dataset-fashion-mnist.
"""

import itertools
import logging
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import optuna
import torch

from benchmarks.rounds import compare, seconds_of, write
from runner import Run, find_runs
from runner.checkpoint import Nothing
from runner.datasets import fashion_mnist
from runner.results import StoredRun

SAMPLES, BATCH, EPOCHS, TRIALS, SEEDS = 12_288, 256, 27, 81, (3, 4, 5)
EXPERIMENT = f"""
    import torch
    from torch import nn

    def main(run, report=lambda score: None):
        cfg = run.cfg
        torch.set_flush_denormal(True)  # Or the worst trials would be ten times as slow as the others.
        x, y, valid_x, valid_y = torch.load(cfg.data, mmap=True)
        train = run.loader("train", torch.utils.data.TensorDataset(x, y), {BATCH}, shuffle=True)
        model = nn.Sequential(nn.Linear(784, cfg.width), nn.ReLU(), nn.Dropout(cfg.dropout), nn.Linear(cfg.width, 10))
        optimizer = torch.optim.AdamW(model.parameters(), cfg.lr, weight_decay=cfg.decay, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, {EPOCHS})
        for _ in run.epochs({EPOCHS}):
            model.train()
            for _, (images, labels) in run.enumerate(train):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
            scheduler.step()
            with torch.no_grad():
                report(run.log(val_acc=(model.eval()(valid_x).argmax(1) == valid_y).float().mean())["val_acc"])
"""
CONFIG = """
    # @package _global_
    {entry: "fashion:main", checkpoint: {monitor: val_acc},
     data: data.pt, lr: 1e-3, decay: 0.01, dropout: 0.0, width: 64}
"""
SPACE = (
    "lr=tag(log,interval(1e-5,1))",
    "decay=tag(log,interval(1e-4,1))",
    "dropout=interval(0,0.7)",
    "width=32,64,128,256",
)
RUNNER = ("-m", "runner")


def best(run: StoredRun) -> float:
    return float((run.best or {}).get("score", 0))


def hyperband(project: Path, seed: int, epochs: int) -> tuple[float, int]:
    """In this process, with TPE. Gives the best score of any trial at any epoch, and the number of trials."""
    train, scores = runpy.run_path(str(project / "fashion.py"))["main"], list[float]()
    sampler, pruner = optuna.samplers.TPESampler(seed=seed), optuna.pruners.HyperbandPruner(1, EPOCHS, 3)
    study = optuna.create_study(study_name="hyperband", direction="maximize", sampler=sampler, pruner=pruner)

    def objective(trial: optuna.Trial) -> float:
        first = len(scores)

        def report(score: float) -> None:
            scores.append(score)
            trial.report(score, epoch := len(scores) - first)
            if epoch < EPOCHS and (len(scores) >= epochs or trial.should_prune()):
                raise optuna.TrialPruned

        cfg = {
            "data": str(project / "data.pt"),
            "lr": trial.suggest_float("lr", 1e-5, 1, log=True),
            "decay": trial.suggest_float("decay", 1e-4, 1, log=True),
            "dropout": trial.suggest_float("dropout", 0, 0.7),
            "width": trial.suggest_categorical("width", [32, 64, 128, 256]),
        }
        with Run(project / f"hyperband/{seed}-{trial.number}", cfg, seed=seed, checkpoint=Nothing()) as run:
            train(run, report)
        return max(scores[first:])

    while len(scores) < epochs:
        study.optimize(objective, n_trials=1)
    return max(scores), len(study.trials)


def one_search(project: Path, seed: int) -> dict[str, float]:
    roots = {name: f"directory.root={name}{seed}" for name in ("search", "all", "seeds")}
    command = "search", "+exp=fashion", "device=cpu", f"seed={seed}", f"--trials={TRIALS}", *SPACE
    seconds = seconds_of(project, *RUNNER, *command, roots["search"])
    trials = find_runs(project / f"search{seed}")
    steps, per_epoch = sum(run.record.step for run in trials), SAMPLES // BATCH
    seconds_of(project, *RUNNER, "rerun", *(str(run.dir) for run in trials), roots["all"])
    whole = find_runs(project / f"all{seed}")
    all_seconds = max(run.record.times["updated"] for run in whole) - whole[0].record.times["created"]
    top = max(whole, key=best)
    seconds_of(project, *RUNNER, "rerun", str(top.dir), "seed=range(8)", roots["seeds"])
    began = time.perf_counter()
    theirs, their_trials = hyperband(project, seed, steps // per_epoch)
    return {
        "winner": max(best(run) for run in trials if run.status == "finished"),
        "best of all": best(top),
        "its std": statistics.stdev(map(best, find_runs(project / f"seeds{seed}"))),
        "Hyperband": theirs,
        "its trials": their_trials,
        "steps / all": steps / sum(run.record.step for run in whole),
        "seconds": seconds,
        "/ all": seconds / all_seconds,
        "Hyperband's": time.perf_counter() - began,
    }


def pauses(project: Path) -> None:
    """A lone trial is paused and promoted at each of the three rungs."""
    numbers = itertools.count()

    def search(*more: str) -> float:
        root = f"directory.root=foo{next(numbers)}"
        return seconds_of(project, *RUNNER, "search", "+exp=foo", "lr=choice(3e-3)", "device=cpu", root, *more)

    compare("One trial of foo", {"straight": lambda: search("--no-pruning"), "paused 3 times": search}, 7, "s")


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    logging.getLogger("runner").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        pauses(project := Path(name))
        write(project, {"fashion.py": EXPERIMENT, "configs/exp/fashion.yaml": CONFIG.lstrip("\n")})
        train, valid, _ = fashion_mnist("/usr/share/datasets/fashion-mnist")
        parts = [*train[:SAMPLES], *valid.tensors]
        torch.save([(each.flatten(1) if each.ndim > 1 else each).clone() for each in parts], project / "data.pt")
        rows = []
        for seed in SEEDS:
            rows.append(one_search(project, seed))
            print(f"seed {seed}:", ", ".join(f"{key} {value:.4g}" for key, value in rows[-1].items()), flush=True)
        print("mean:  ", ", ".join(f"{key} {statistics.mean(row[key] for row in rows):.4g}" for key in rows[0]))


if __name__ == "__main__":
    main()
