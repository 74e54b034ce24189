"""Several ranks, with gloo on loopback.

Most tests start each rank as torchrun would, but forked from the harness, which spares each an import of torch.
"""

import json
import os
import signal
import socket
import sys

import pytest
import torch
from project import (
    LOOPBACK,
    ON_ONE_THREAD,
    Project,
    assert_same,
    assert_same_run,
    free_port,
    record,
    rows,
    run_ranks,
    tracked,
    wait_for,
)

pytestmark = pytest.mark.slow


def torchrun(project, count, *arguments, env=None, restarts=0):
    options = [f"--nproc-per-node={count}", f"--max-restarts={restarts}"]
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *place, "-m", "runner"]
    return project.start(*arguments, env=LOOPBACK | (env or {}), command=command)


@pytest.fixture(scope="module")
def unstopped(tmp_path_factory):
    made = {}

    def folder(count, *overrides):
        if (count, overrides) not in made:
            project = Project(tmp_path_factory.mktemp("unstopped")).with_subject()
            run_ranks(project, count, *ON_ONE_THREAD, *overrides)
            made[count, overrides] = project.only_run()
        return made[count, overrides]

    return folder


@pytest.mark.parametrize(("count", "form"), [(2, ()), (3, ("form=epochs", "length=8"))], ids=str)
def test_ranks_that_are_killed_and_resumed_end_with_the_unstopped_bits(subject, unstopped, count, form):
    command = [*ON_ONE_THREAD, *form, "checkpoint.every_steps=1"]
    for step, victim, workers in ((1, 0, 0), (4, count - 1, 1), (7, 1, 0)):
        codes = [-signal.SIGKILL if rank == victim else 1 for rank in range(count)]
        stop = {"STOP": f"SIGKILL@{step}@{victim}"}
        results = run_ranks(subject, count, *command, f"loader.num_workers={workers}", env=stop, codes=codes)
        assert all("another rank has ended" in result.err for result in results if result.code == 1)
    assert "Resuming at" in run_ranks(subject, count, *command)[0].out
    assert_same_run(subject.only_run(), unstopped(count, *form))
    assert record(subject.only_run())["hardware"]["world_size"] == count


def test_a_signal_to_one_rank_saves_and_stops_them_all(subject, unstopped):
    results = run_ranks(subject, 3, *ON_ONE_THREAD, env={"STOP": "SIGTERM@4@2"}, codes=143)
    assert (record(subject.only_run())["status"], record(subject.only_run())["step"]) == ("stopped", 5)
    assert "on 3 ranks again:\n  torchrun --nproc-per-node=3 -m runner resume=" in results[0].err
    assert "Resuming at step 5 of 12" in run_ranks(subject, 3, *ON_ONE_THREAD)[0].out
    assert_same_run(subject.only_run(), unstopped(3))


def test_torchrun_restarts_stopped_ranks_and_they_resume(subject, unstopped):
    process = torchrun(subject, 2, *ON_ONE_THREAD, "overwrite=true", env={"HOLD": 3}, restarts=1)

    def held():
        return [int(path.name.partition("-")[2]) for path in subject.dir.glob("held-*")]

    wait_for(lambda: len(held()) == 2)
    os.kill(held()[0], signal.SIGTERM)
    (subject.dir / "go").touch()
    result = process.wait()
    assert result.code == 0, result.text
    assert "Resuming at step 4 of 12" in result.out  # Its own restart does not overwrite again.
    assert_same_run(subject.only_run(), unstopped(2))


def test_a_signal_to_torchrun_saves_the_run(subject, unstopped):
    process = torchrun(subject, 2, *ON_ONE_THREAD, "loader.num_workers=1", env={"HOLD": 6})
    wait_for(lambda: len(list(subject.dir.glob("held-*"))) == 2)
    os.kill(process.pid, signal.SIGTERM)
    wait_for(lambda: "SIGTERM: stopping" in process.text)
    (subject.dir / "go").touch()
    process.wait()
    assert (record(subject.only_run())["status"], record(subject.only_run())["step"]) == ("stopped", 7)
    run_ranks(subject, 2, f"resume={subject.only_run()}")
    assert_same_run(subject.only_run(), unstopped(2))


@pytest.mark.parametrize("launcher", ["torchrun", "none"])
def test_a_failure_on_one_rank_is_the_runs_failure(subject, unstopped, launcher):
    command, env = [*ON_ONE_THREAD, "checkpoint.every_steps=2"], {"STOP": "raise@5@1"}
    if launcher == "torchrun":  # Which sends the other ranks a SIGTERM, that must not hide the cause.
        assert torchrun(subject, 2, *command, env=env).wait().code == 1
    else:
        assert "Traceback" not in run_ranks(subject, 2, *command, env=env, codes=1)[0].text
    stored = record(subject.only_run())
    assert (stored["status"], stored["error"]["type"]) == ("failed", "ValueError")
    assert stored["error"]["message"] == "on rank 1: asked to fail"
    assert (subject.only_run() / "run.log").read_text().count("ValueError: asked to fail") == 1
    assert "Resuming at step 4" in run_ranks(subject, 2, *command)[0].out
    assert_same_run(subject.only_run(), unstopped(2))


def test_a_changed_number_of_ranks_is_refused_and_changes_nothing(subject):
    run_ranks(subject, 2, *ON_ONE_THREAD, env={"STOP": "SIGTERM@4"}, codes=143)
    before = subject.files()
    assert "saved by 2 rank(s)" in subject.run(*ON_ONE_THREAD, code=2).err
    results = run_ranks(subject, 3, *ON_ONE_THREAD, codes=2)
    assert "saved by 2 rank(s), and cannot go on exactly with 3" in results[0].err
    assert not any("Traceback" in result.text for result in results)
    assert subject.files() == before
    subject.run(*ON_ONE_THREAD, f"init_from={subject.only_run()}@5")


def test_a_finished_run_is_not_trained_again_and_one_process_evaluates_it(subject):
    run_ranks(subject, 2, *ON_ONE_THREAD)
    before = subject.files()
    first, second = run_ranks(subject, 2, *ON_ONE_THREAD)
    assert "finished already" in first.out and not second.text
    assert subject.files() == before
    scored = float(subject.run("eval", subject.only_run()).out.rpartition("result: ")[2].split()[0])
    assert scored == pytest.approx(record(subject.only_run())["result"], abs=0.2)  # Its noise is keyed by batch.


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


def test_ranks_share_weights_draw_apart_and_each_get_their_own_state_back(project):
    code = """
        import os, random, numpy, torch
        def main(run):
            model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
            optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
            own, draws = torch.Generator().manual_seed(run.rank), []
            forward = run.parallel(model)
            run.track(model=forward, optimizer=optimizer, own=own, draws=draws)
            state = run.state(total=0)
            for step in run.steps(8):
                state.total += run.rank
                draws.append([torch.rand(()).item(), random.random(), numpy.random.rand()])
                with torch.enable_grad() if step % 2 else forward.no_sync():
                    forward(torch.randn(4, 2, generator=own)).pow(3).sum().backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                if step == 4 and "STOP" in os.environ:  # Each rank holds gradients of its own.
                    os.kill(os.getpid(), 15)
            ending = {"model": model.state_dict(), "draws": draws, "total": state.total}
            torch.save(ending, f"{run.cfg.directory.root}-{run.rank}.pt")
    """
    project.experiment("x", code)
    run_ranks(project, 3, "+exp=x", "directory.root=whole")
    run_ranks(project, 3, "+exp=x", env={"STOP": 1}, codes=143)
    assert "Resuming at step 5" in run_ranks(project, 3, "+exp=x")[0].out
    endings = [torch.load(project.dir / f"runs-{rank}.pt") for rank in range(3)]
    assert_same(endings, [torch.load(project.dir / f"whole-{rank}.pt") for rank in range(3)])
    assert [ending["total"] for ending in endings] == [0, 8, 16]
    assert len({draw for ending in endings for step in ending["draws"] for draw in step}) == 3 * 8 * 3
    assert all(torch.equal(ending["model"]["0.weight"], endings[0]["model"]["0.weight"]) for ending in endings)
    assert_same(tracked(project.only_run() / "checkpoints/latest.pt")["model"], endings[0]["model"])


def test_the_stock_trainer_accumulates_and_resumes_on_three_ranks(project):
    code = """
        import os, torch
        class Stopping(torch.optim.AdamW):
            def step(self):
                super().step()
                if os.environ.get("STOP") == f"{next(iter(self.state.values()))['step']:.0f}@{os.environ['RANK']}":
                    os.kill(os.getpid(), 15)
    """
    project.write("stopping.py", code)
    command = ["+exp=digits", "epochs=3", "accumulate=3", "optimizer._target_=stopping.Stopping", *ON_ONE_THREAD[1:]]
    run_ranks(project, 3, *command, "directory.root=whole")
    run_ranks(project, 3, *command, env={"STOP": "7@1"}, codes=143)
    assert "Resuming at step 7" in run_ranks(project, 3, *command)[0].out
    assert_same_run(project.only_run(), project.only_run("whole"))
    assert record(project.only_run())["result"] > 0.5


def test_ranks_stop_early_together(project):
    run_ranks(project, 2, "+exp=digits", "epochs=9", "lr=0", "patience=2", *ON_ONE_THREAD[1:])
    assert [row["epoch"] for row in rows(project.only_run()) if "epoch" in row] == [0, 1, 2]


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


def test_only_rank_0_logs_and_writes(subject):
    code = """
        import os
        class Witness:
            def __init__(self):
                self.note("made")
            def note(self, *event):
                with open("witness.txt", "a") as file:
                    print(os.environ["RANK"], event[0] if isinstance(event[0], str) else "called", file=file)
            open = log = close = note
    """
    subject.write("witness.py", code)
    subject.edit(
        "experiments/subject.py", "    return validate()", "    run.save('rank.json', run.rank)\n    return validate()"
    )
    first, second = run_ranks(subject, 2, *ON_ONE_THREAD, "+logger.witness._target_=witness.Witness")
    folder = subject.only_run()
    calls = ["0 called"] * (len(rows(folder)) + 1)
    assert (subject.dir / "witness.txt").read_text().splitlines() == ["0 made", *calls, "0 finished"]
    assert "score=" in first.out and not second.out
    assert json.loads((folder / "rank.json").read_text()) == 0


def test_logging_on_one_rank_alone_names_the_remedy(project):
    code = """
        def main(run):
            for step in run.steps(3):
                if run.rank == 0:
                    run.log(a=1)
    """
    project.experiment("x", code)
    assert "not under `if run.rank == 0`" in run_ranks(project, 2, "+exp=x", codes=1)[0].err


def test_ranks_with_different_commands_are_refused(subject):
    first, _ = run_ranks(subject, 2, *ON_ONE_THREAD, "seed={rank}", codes=2)
    assert "RANK=0 WORLD_SIZE=1" in first.err
    assert not (subject.dir / "runs").exists()


def test_every_rank_takes_the_thread_count_that_is_recorded(project):
    project.experiment("x", "import torch\ndef main(run):\n    return torch.get_num_threads()")
    shared = LOOPBACK | {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    nodes = [project.start("+exp=x", env=shared | {"RANK": rank, "SLURM_CPUS_PER_TASK": rank + 1}) for rank in (0, 1)]
    assert [node.wait().code for node in nodes] == [0, 0]
    assert record(project.only_run())["result"] == record(project.only_run())["hardware"]["threads"] == 1


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"RANK": "first", "WORLD_SIZE": 2}, "RANK must be a whole number"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK is 2, and WORLD_SIZE is 2"),
        ({"RANK": 0, "WORLD_SIZE": 2}, "MASTER_ADDR"),
    ],
)
def test_an_environment_that_describes_no_group_is_refused(subject, env, message):
    assert message in subject.refused(*ON_ONE_THREAD, env=env)


def test_a_port_that_is_taken_is_refused(subject):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": taken.getsockname()[1]}
        assert "MASTER_PORT" in subject.refused(*ON_ONE_THREAD, env={"RANK": 0, "WORLD_SIZE": 2} | place)


def test_a_local_sweep_under_torchrun_is_refused(subject):
    assert "tasks_per_node" in run_ranks(subject, 2, "-m", *ON_ONE_THREAD, "seed=0,1", codes=2)[0].err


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


COPIES = """
    import os, torch
    import torch.distributed as dist

    def main(run):
        way, model = run.cfg.way, torch.nn.Linear(200, 100)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        stage = torch.nn.Linear(1, 1 + run.rank)
        frozen = torch.nn.Parameter(torch.rand(1) + run.rank, requires_grad=False)
        model.codebook, average = torch.nn.Parameter(torch.zeros(3), requires_grad=False), torch.nn.Linear(200, 100)
        run.track(model=model, optimizer=optimizer, stage=stage, frozen=frozen, average=average)
        optimizer.add_param_group({"params": stage.parameters()})
        forward = run.parallel(model) if way in ("unused", "local", "late", "codebook") else model
        if way == "local":
            run.per_rank("model")
        for step in run.steps(7):
            (forward if way in ("late", "codebook") else model)(torch.randn(2, 200)).square().mean().backward()
            for parameter in (model.weight, model.bias) if way == "by hand" else ():
                dist.all_reduce(parameter.grad)
            optimizer.step(), optimizer.zero_grad()
            for parameter in model.parameters() if way == "local" and step % 3 == 0 else ():
                dist.all_reduce(parameter.data.div_(2))
            if run.rank == 0:
                average.weight.data.lerp_(model.weight.data, 0.5)
            if way == "codebook":
                model.codebook += torch.rand(3)
            if way == "late" and step == 5:
                model.weight.data.view(torch.int32)[50, 77:79] += run.rank * torch.tensor([1, -1])
            if os.environ.get("STOP") == str(step):
                run.stop()
        return model.weight.double().sum().item()
"""


@pytest.mark.parametrize(
    ("overrides", "found"),
    [
        (["way=alone"], "step 1: model.weight and 1 more"),
        (["way=unused"], "step 1: model.weight and 1 more"),
        (["way=codebook"], "step 1: model.codebook."),
        (["way=late", "checkpoint.every_steps=6"], "step 6: model.weight."),
        (["way=late", "checkpoint=none"], "step 7: model.weight."),
    ],
    ids=str,
)
def test_ranks_whose_weights_part_are_refused(project, overrides, found):
    project.experiment("x", COPIES, "way: alone")
    first, _ = run_ranks(project, 2, "+exp=x", "device=cpu", *overrides, codes=2)
    assert f"weights differ at {found}" in first.err and "Traceback" not in first.err
    assert "run.parallel(model)" in first.err and "run.per_rank('model')" in first.err
    assert not list(project.dir.glob("runs/**/step-[67].pt"))


def test_ranks_may_reduce_by_hand_or_say_that_their_weights_differ(project):
    project.experiment("x", COPIES, "way: local\ndevice: {threads: 1}")
    assert not run_ranks(project, 2, "+exp=x", "device=cpu", "way=by hand", "directory.root=hand")[0].err
    assert not run_ranks(project, 2, "+exp=x", "device=cpu", "directory.root=whole")[0].err
    run_ranks(project, 2, "+exp=x", "device=cpu", env={"STOP": 1}, codes=75)
    run_ranks(project, 2, "+exp=x", "device=cpu")
    assert_same_run(project.only_run(), project.only_run("whole"))


@pytest.mark.parametrize(
    "wrap", ["run.parallel(model, find_unused_parameters=False)", "torch.nn.parallel.DistributedDataParallel(model)"]
)
def test_a_resume_under_a_ddp_that_regroups_its_gradients_is_marked(project, wrap):
    code = f"""
        import torch
        def main(run):
            run.track(model=(model := torch.nn.Linear(2, 2)))
            forward = {wrap}
            for step in run.steps(2):
                forward(torch.randn(2, 2)).sum().backward()
                if step == 0:
                    run.stop()
    """
    project.experiment("x", code)
    run_ranks(project, 3, "+exp=x", "device=cpu", codes=75)
    assert not record(project.only_run()).get("inexact")
    assert "find_unused_parameters=True" in run_ranks(project, 3, "+exp=x", "device=cpu")[0].err
    assert "another order" in record(project.only_run())["inexact"][0]


@pytest.mark.parametrize(
    ("seeding", "env", "expected"),
    [("exact", {}, "0"), ("fast", {}, None), ("warn", {"NCCL_NVLS_ENABLE": "1"}, "1")],
)
def test_nccl_is_kept_off_nvls_before_the_experiment_can_use_it(project, monkeypatch, seeding, env, expected):
    monkeypatch.delenv("NCCL_NVLS_ENABLE", raising=False)
    project.experiment("x", "import os\nON = os.environ.get('NCCL_NVLS_ENABLE')\ndef main(run):\n    return ON")
    run_ranks(project, 2, "+exp=x", "device=cpu", f"seeding={seeding}", env=env)
    assert record(project.only_run())["result"] == expected


CHECKPOINTED = """
    import torch
    from torch.utils.checkpoint import checkpoint

    class Net(torch.nn.Sequential):
        def forward(self, x, reentrant):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=reentrant))

    def main(run):
        model = Net(*(torch.nn.Linear(4, 4) for _ in range(3)))
        run.track(model=model)
        parallel = run.parallel(model, **run.cfg.ddp)
        for step in run.steps(3):
            parallel(torch.ones(2, 4), run.cfg.reentrant).sum().backward()
"""


def test_reentrant_checkpointing_is_named_and_both_remedies_work_in_silence(project):
    project.experiment("x", CHECKPOINTED, "reentrant: true\nddp: {}")
    failed = run_ranks(project, 2, "+exp=x", "device=cpu", codes=1)
    assert any("use_reentrant=False" in result.err and "Reentrant activation" in result.err for result in failed)
    for remedy in ("reentrant=false", "+ddp.find_unused_parameters=false"):
        for result in run_ranks(project, 2, "+exp=x", "device=cpu", remedy):
            assert "find_unused_parameters=True" not in result.text
