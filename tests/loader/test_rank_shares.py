"""How the ranks of a real run share a loader's samples."""

import json

import pytest
import torch
from project import record, rows, run_ranks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("count", [2, 3])
def test_every_sample_counts_once_in_a_pass_and_in_an_average(project, count):
    code = """
        import json, pathlib, torch
        CASES = [(11, 4), (13, 4), (12, 4), (100, 256), (7, 1), (1, 4), (2, 1)]
        def main(run):
            seen = {}
            for size, batch in CASES:
                for shuffle in (False, True):
                    name = f"{size} {batch} {shuffle}"
                    seen[name] = []
                    for ids in run.loader(name, torch.arange(size), batch, shuffle, num_workers=0):
                        seen[name].append(ids.tolist())
                        run.average(len(ids), **{name: ids.double().square().mean()})
            run.log(rank=run.rank)
            pathlib.Path(f"seen-{run.rank}.json").write_text(json.dumps(seen))
            return {"rank": run.rank, "same": "text"}
    """
    project.experiment("x", code)
    run_ranks(project, count, "+exp=x")
    seen = [json.loads((project.dir / f"seen-{rank}.json").read_text()) for rank in range(count)]
    (row,) = rows(project.only_run())
    for name in seen[0]:
        size, batch = map(int, name.split()[:2])
        shares = [[sample for ids in own[name] for sample in ids] for own in seen]
        used = sorted(sample for share in shares for sample in share)
        assert max(map(len, shares)) - min(map(len, shares)) <= 1, name
        if size < count:  # Too few to go round, so each rank reads them all.
            assert all(sorted(share) == list(range(size)) for share in shares), name
        elif name == "7 1 True":  # DDP needs equal counts, and a batch of one cannot be split.
            assert len(used) == len(set(used)) == 6
        else:
            assert used == list(range(size)), name
        assert batch == 1 or len({len(own[name]) for own in seen}) == 1, name
        assert row[name] == pytest.approx(sum(sample**2 for sample in used) / len(used), rel=1e-12)
    assert row["rank"] == (count - 1) / 2
    assert record(project.only_run())["result"] == {"rank": (count - 1) / 2, "same": "text"}


@pytest.mark.parametrize("kind", ["stream", "plain"])
def test_a_stream_and_the_plain_loader_are_shared_and_resume(project, kind):
    code = """
        import os, torch
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(21))
        def main(run):
            plain = run.cfg.kind == "plain"
            loader = run.loader("data", range(21) if plain else Stream(), 2, shuffle=plain, num_workers=0)
            seen = []
            run.track(seen=seen)
            for step in run.steps(4):
                seen += loader.next().tolist()
                if step == 1 and "STOP" in os.environ:
                    os.kill(os.getpid(), 15)
            torch.save(seen, f"seen-{run.rank}.pt")
    """
    project.experiment("x", code, f"kind: {kind}")
    command = ["+exp=x", f"loader={'plain' if kind == 'plain' else 'seeded'}"]
    run_ranks(project, 3, *command, env={"STOP": 1}, codes=143)
    assert "Resuming at step 2" in run_ranks(project, 3, *command)[0].out
    assert sorted(sample for rank in range(3) for sample in torch.load(project.dir / f"seen-{rank}.pt")) == [*range(21)]


SAMPLED = """
    import json, os, pathlib, torch
    from torch.utils import data

    class Share:
        def __init__(self, run, size):
            self.run, self.size = run, size
        def __iter__(self):
            return iter(torch.randperm(self.size)[self.run.rank :: self.run.world_size].tolist())

    def main(run):
        rank, rows, seen = run.rank, torch.arange(17), {}
        loaders = {
            "share": run.loader("share", rows, 4, sampler=Share(run, 16)),
            "uneven": run.loader("uneven", rows, 4, sampler=Share(run, 17)),
            "dropped": run.loader("dropped", rows, 3, sampler=Share(run, 17), drop_last=True),
            "batches": run.loader("batches", rows, batch_sampler=data.BatchSampler(range(rank, 16, 2), 4, False)),
            "names": run.loader("names", {str(n): n for n in range(16)}, 4, num_workers=0,
                                sampler=list(map(str, range(rank, 16, 2)))),
            "whole": run.loader("whole", rows, 4, sampler=data.SubsetRandomSampler(range(16))),
            "alike": run.loader("alike", rows[:8], 4, sampler=data.DistributedSampler(range(8), 1, 0)),
        }
        if rank == 0:
            assert len(loaders["uneven"]) == 3
        run.track(seen=seen)
        for epoch in run.epochs(2):
            for _, name in run.enumerate(list(loaders)):
                for i, batch in run.enumerate(loaders[name]):
                    seen.setdefault(f"{name} {epoch}", []).append(batch.tolist())
                    if os.environ.get("STOP") == f"{name} {epoch} {i}":
                        run.stop()
        pathlib.Path(f"seen-{rank}.json").write_text(json.dumps(seen))
"""


def test_a_sampler_that_takes_its_ranks_share_is_not_split_again(project):
    project.experiment("x", SAMPLED)
    run_ranks(project, 2, "+exp=x", env={"STOP": "uneven 1 0"}, codes=75)
    run_ranks(project, 2, "+exp=x")
    first, second = (json.loads((project.dir / f"seen-{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == 14 and not record(project.only_run()).get("inexact")
    for key in first:
        name, used = key.split()[0], [sample for batch in first[key] + second[key] for sample in batch]
        assert len(first[key]) == len(second[key]), key
        if name == "alike":  # As tensor parallelism needs it.
            assert first[key] == second[key] and len(set(used)) == 8
        elif name == "dropped":
            assert len(used) == len(set(used)) == 12
        else:
            assert sorted(used) == list(range(17 if name == "uneven" else 16)), key


def test_data_that_the_ranks_could_not_share_without_loss_is_refused(project):
    code = """
        import pathlib, torch
        from torch.utils import data
        from runner import RunnerError

        class Files:
            def __init__(self, paths, **more):
                vars(self).update(more, paths=paths)
            def __len__(self):
                return len(self.paths)
            def __getitem__(self, index):
                return self.paths[index]

        def main(run):
            rank, rows, paths = run.rank, torch.arange(8), [f"{n}.png" for n in range(8)]
            cases = {
                "order": (rows, {"sampler": rows.roll(rank).tolist()}),
                "subset": (data.Subset(list(range(8)), range(rank, 8, 2)), {}),
                "tensors": (data.TensorDataset(rows[rank::2]), {}),
                "length": (list(range(rank, 9, 2)), {"sampler": range(4)}),
                "paths": (Files(paths[rank::2]), {}),
                "copied": (Files([f"/scratch/{rank}/{path}" for path in paths], labels=rows.numpy(), rank=rank), {}),
                "features": (data.TensorDataset(rows + 1e-3 * rank, rows), {}),
                "remedy": (rows[rank::2], {"sampler": data.DistributedSampler(range(4), 1, 0)}),
                "microbatches": (rows, {"sampler": range(rank, 8, 2), "microbatches": 2}),
            }
            for name, (dataset, options) in cases.items():
                try:
                    len(run.loader(name, dataset, 2, **options))
                except RunnerError as error:
                    pathlib.Path(f"{name}.refused").write_text(str(error))
    """
    project.experiment("x", code)
    run_ranks(project, 2, "+exp=x")
    refused = {path.stem: path.read_text() for path in project.dir.glob("*.refused")}
    assert "same samples in another order" in refused.pop("order")
    assert "and so does its sampler" in refused.pop("microbatches")
    assert refused.keys() == {"subset", "tensors", "length", "paths"}
    assert all("DistributedSampler(dataset, 1, 0)" in message for message in refused.values())


def test_a_score_from_one_ranks_part_of_a_loader_is_refused(project):
    code = """
        import torch
        def main(run):
            rows = torch.arange(8)
            whole = torch.utils.data.DistributedSampler(rows, 1, 0, shuffle=False) if run.cfg.whole else None
            train, valid = run.loader("train", rows, 2), run.loader("valid", rows, 2, sampler=whole)
            if run.rank == 0:
                next(iter(train))
                return torch.cat(list(valid)).sum().item()
    """
    project.experiment("x", code, "whole: false")
    assert "rank 1 has not read its part" in run_ranks(project, 2, "+exp=x", codes=2)[0].err
    assert "result: 28" in run_ranks(project, 2, "+exp=x", "whole=true")[0].out


def test_one_validation_sample_gets_its_score_on_two_ranks(project):
    code = """
        import torch
        def main(run):
            model = torch.nn.BatchNorm1d(1)
            forward = run.parallel(model).eval()  # Its first call waits for every rank.
            valid = run.loader("valid", torch.tensor([[3.0]]), 4)
            for _, x in run.enumerate(valid):
                run.average(len(x), mean=forward(x).mean().round())
            return run.log(plain=torch.cat(list(valid)).mean())
    """
    project.experiment("x", code)
    run_ranks(project, 2, "+exp=x", "device=cpu")
    assert record(project.only_run())["result"] == {"mean": 3, "plain": 3}
