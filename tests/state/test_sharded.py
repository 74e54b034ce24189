"""FSDP2, tensor parallelism and ZeRO need no more than `run.track`."""

import json
import shutil

import pytest
import torch
from project import Project, assert_same, record, rows, run_ranks, start_ranks
from safetensors.torch import load_file

slow = pytest.mark.slow
SHARDED = """
    import os, signal, threading, torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def whole(tree):
        if isinstance(tree, dict):
            return {key: whole(value) for key, value in tree.items()}
        return tree.full_tensor() if hasattr(tree, "full_tensor") else tree

    def interfere(run):
        '''FAULT=rank,number,how strikes at that file operation of the writer's thread, from step 4 on.'''
        rank, number, how = os.environ["FAULT"].split(",")
        count = [0]
        def struck(real):
            def call(*arguments, **keywords):
                count[0] += threading.current_thread().name == "runner-checkpoint"
                if count[0] == int(number) and threading.current_thread().name == "runner-checkpoint":
                    open("struck", "w").close()
                    os.kill(os.getpid(), signal.SIGKILL) if how == "kill" else open("/dev/full", "wb", 0).write(b"x")
                return real(*arguments, **keywords)
            return call
        # A kill leaves a resume something else to find only where a name has come or gone.
        names = ("replace", "rmdir") if how == "kill" else ("replace", "fsync", "unlink", "mkdir", "rmdir", "symlink")
        for name in names if run.rank == int(rank) else ():
            setattr(os, name, struck(getattr(os, name)))

    def main(run):
        kind, data = run.cfg.kind, torch.randn(48, 5)
        model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 6), nn.Linear(6, 1))
        model[0].register_parameter("unused", nn.Parameter(torch.ones(3)))
        forward, sampler = model, None
        if kind == "fsdp" and dist.is_initialized():
            for each in (model[3], model):
                fully_shard(each, mesh=init_device_mesh("cpu", (run.world_size,)))
        if kind == "tp":
            model[2].p, sampler = 0, torch.utils.data.DistributedSampler(data, 1, 0)
            parallelize_module(model, init_device_mesh("cpu", (run.world_size,)), {"3": ColwiseParallel(), "4": RowwiseParallel()})
        if kind == "zero" and run.world_size > 1:
            optimizer, forward = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01), run.parallel(model)
        else:
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        if run.cfg.init_from:
            return torch.save(whole(model.state_dict()), f"initial-{run.rank}.pt")
        train = run.loader("train", data, 4, shuffle=sampler is None, sampler=sampler)
        for step in run.steps(8):
            if os.environ.get("DUMP") == str(step):
                own = getattr(optimizer, "optim", optimizer).state
                moments = {name: whole(own[p]) for name, p in model.named_parameters() if p in own}
                torch.save([whole(dict(model.named_parameters())), moments], f"dump-{run.world_size}-{run.rank}.pt")
            if step == 3 and "FAULT" in os.environ:
                [t.join() for t in threading.enumerate() if t.name == "runner-checkpoint"]
                interfere(run)
            x = train.next()
            (forward(x) - x.sum(1, keepdim=True)).square().mean().backward()
            if step % 3 != 1:  # Else the gradients are saved.
                optimizer.step(), optimizer.zero_grad(), scheduler.step()
            with torch.no_grad():
                run.log(score=abs(step - 4.0), loss=model.eval()(data).square().mean())
            model.train()
            name, _, where = os.environ.get("STOP", "").partition("@")
            if where == str(step) and (name == "SIGKILL" or run.rank == 1):
                if name == "SIGKILL":
                    [t.join() for t in threading.enumerate() if t.name == "runner-checkpoint"]
                    dist.barrier()
                os.kill(os.getpid(), getattr(signal, name))
        torch.save(whole(model.state_dict()), run.dir / f"last-{run.rank}.out")
        run.load_best()
        torch.save(whole(model.state_dict()), f"{run.dir}/best-{run.rank}.out" if run.cfg.writes else os.devnull)
        return model.eval()(data).sum().item()
"""
CONFIG = "kind: fsdp\nwrites: true\ncheckpoint: {monitor: score, mode: min, every_steps: 1}"


@pytest.fixture
def sharded(project):
    project.experiment("sharded", SHARDED, CONFIG)
    return project


@pytest.fixture(scope="module")
def unstopped(tmp_path_factory):
    made = {}

    def run(kind, count):
        if (kind, count) not in made:
            project = Project(tmp_path_factory.mktemp("unstopped"))
            project.experiment("sharded", SHARDED, CONFIG)
            assert "Warning:" not in run_ranks(project, count, "+exp=sharded", f"kind={kind}")[0].err.replace(
                "UserWarning", ""
            )
            made[kind, count] = project
        return made[kind, count]

    return run


def assert_same_end(project, reference, count):
    first, second = project.only_run(), reference.only_run()
    for name in (f"{which}-{rank}.out" for which in ("last", "best") for rank in range(count)):
        assert_same(torch.load(first / name), torch.load(second / name), name)
    assert rows(first) == rows(second) and record(first)["result"] == record(second)["result"]
    assert not record(first).get("inexact")
    names = {path.name.partition(".")[0]: path for path in (first / "checkpoints").glob("*.shards")}
    assert sorted(names) == ["best-4-5", "step-7", "step-8"]
    assert all(len(list(path.iterdir())) == count for path in names.values())


CASES = [("fsdp", 2), *(pytest.param(*each, marks=slow) for each in [("tp", 2), ("zero", 2)])]


@pytest.mark.parametrize(("kind", "count"), CASES)
def test_kills_and_signals_change_no_bit(sharded, unstopped, kind, count):
    command = ["+exp=sharded", f"kind={kind}"]
    run_ranks(sharded, count, *command, env={"STOP": "SIGKILL@2"}, codes=-9)
    stopped = run_ranks(sharded, count, *command, env={"STOP": "SIGTERM@5"}, codes=143)[0]
    assert "Resuming at step 2" in stopped.out and "saved at step 6" in stopped.err
    run_ranks(sharded, count, *command)
    assert_same_end(sharded, unstopped(kind, count), count)


@slow
def test_ranks_that_share_no_disk_go_on_from_the_mirror(sharded, unstopped, tmp_path):
    other = Project(tmp_path / "other")
    other.experiment("sharded", SHARDED, CONFIG)
    command = "+exp=sharded", "kind=fsdp", f"directory.mirror={tmp_path / 'mirror'}"

    def attempt(disks, **env):
        for disk in disks:
            shutil.rmtree(disk.dir / "runs", ignore_errors=True)
        return [process.wait() for process in start_ranks(disks, 2, *command, env=env)]

    assert [each.code for each in attempt([other, sharded], STOP="SIGTERM@5")] == [143, 143]
    results = attempt([sharded, other])
    assert [each.code for each in results] == [0, 0] and "Resuming at step 6" in results[0].out, results
    for path in other.dir.glob("runs/sharded/.*.ranks/*.out"):
        shutil.copy(path, sharded.only_run())
    assert_same_end(sharded, unstopped("fsdp", 2), 2)


@slow
def test_each_rank_stores_its_own_part_and_keeps_its_own_buffers(unstopped):
    folder = unstopped("fsdp", 2).only_run()
    parts = [torch.load(path)["chunks"] for path in sorted((folder / "checkpoints/step-8.shards").iterdir())]
    assert [len(part["/'model'/'value'/'0.weight'"][1]) for part in parts] == [4, 3]
    means = [torch.load(folder / f"best-{rank}.out")["1.running_mean"] for rank in (0, 1)]
    assert not torch.equal(*means)


@slow
@pytest.mark.parametrize(("damage", "count"), [("bit", 2), ("bit", 3), ("gone", 2), ("other step", 2)])
def test_a_damaged_shard_means_an_earlier_checkpoint(sharded, unstopped, damage, count):
    run_ranks(sharded, count, "+exp=sharded", env={"STOP": "SIGKILL@3"}, codes=-9)
    newest, earlier = (next(sharded.only_run().glob(f"checkpoints/step-{step}.shards/rank-1-*")) for step in (3, 2))
    content = bytearray((earlier if damage == "other step" else newest).read_bytes())
    content[len(content) // 2] ^= damage == "bit"
    newest.unlink() if damage == "gone" else newest.write_bytes(content)
    resumed = run_ranks(sharded, count, "+exp=sharded")[0]
    assert "is damaged" in resumed.err and "Resuming at step 2" in resumed.out
    for path in sharded.only_run().glob("checkpoints/*.damaged"):
        path.unlink()
        shutil.rmtree(path.with_name("step-3.shards"))
    assert_same_end(sharded, unstopped("fsdp", count), count)


@slow
@pytest.mark.parametrize(
    ("rank", "how", "numbers"),
    [(0, "kill", range(1, 9)), (1, "kill", (1, 2)), (1, "full", (1, 4)), (0, "full", range(1, 19, 5))],
    ids=str,
)
def test_a_fault_at_each_file_operation_of_a_save_loses_nothing(sharded, unstopped, rank, how, numbers):
    """Each attempt goes on from the same checkpoint, and strikes a later operation."""
    count = 2
    run_ranks(sharded, count, "+exp=sharded", env={"STOP": "SIGKILL@3"}, codes=-9)
    start = shutil.copytree(sharded.dir / "runs", sharded.dir.parent / "start", symlinks=True)
    for number in numbers:
        shutil.rmtree(sharded.dir / "runs")
        shutil.copytree(start, sharded.dir / "runs", symlinks=True)
        env = {"FAULT": f"{rank},{number},{how}"}
        codes = [process.wait().code for process in start_ranks(sharded, count, "+exp=sharded", env=env)]
        (sharded.dir / "struck").unlink()
        assert (codes[rank] == -9) if how == "kill" else (codes == [0] * count)
        if how == "kill":
            run_ranks(sharded, count, "+exp=sharded")
        assert_same_end(sharded, unstopped("fsdp", count), count)


@slow
@pytest.mark.parametrize("kind", ["fsdp", "zero"])
def test_a_child_on_other_ranks_loads_identical_state(sharded, kind):
    def dumped(count):
        parts = [torch.load(sharded.dir / f"dump-{count}-{rank}.pt") for rank in range(count)]
        return [
            parts[0][0],
            dict(sorted(item for _, moments in parts[: count if kind == "zero" else 1] for item in moments.items())),
        ]

    run_ranks(sharded, 2, "+exp=sharded", f"kind={kind}", env={"STOP": "SIGKILL@3", "DUMP": 3}, codes=-9)
    parent = sharded.only_run()
    for count in (3, 1):
        assert "not exact" in run_ranks(sharded, count, f"resume={parent}", env={"DUMP": 3})[0].err
        assert_same(dumped(count), dumped(2))


@slow
def test_eval_export_and_init_from_read_a_sharded_run(unstopped, sharded):
    folder = shutil.copytree(unstopped("fsdp", 2).only_run(), sharded.dir / "done", symlinks=True)
    best, last = (torch.load(folder / f"{which}-0.out") for which in ("best", "last"))
    sharded.run("export", folder, "-o", "best.safetensors")
    sharded.run("export", folder, "--checkpoint", "latest", "-o", "out/last.pt")
    assert_same(load_file(sharded.dir / "best.safetensors"), dict(best))
    assert_same(torch.load(sharded.dir / "out/last.pt"), dict(last))
    for count, source in ((3, "done"), (2, "best.safetensors"), (1, "done")):
        run_ranks(sharded, count, "+exp=sharded", f"name=n{count}", f"init_from={source}")
        assert_same(torch.load(sharded.dir / f"initial-{count - 1}.pt"), best)
    first, other = run_ranks(sharded, 2, "eval", "done", "--json")
    assert json.loads(first.out)["result"] == record(folder)["result"] and not other.out
    alone = sharded.run("eval", "done", "--json")
    assert isinstance(json.loads(alone.out)["result"], float) and "Rank 0's is used here" in alone.err


@slow
def test_the_stock_trainer_shards_its_model(project):
    command = ["+exp=digits", "model=cnn", "epochs=1", "+fsdp=true", "clip_grad_norm=1"]
    assert "Warning: " not in run_ranks(project, 2, *command)[0].err.replace("UserWarning", "")
    assert record(project.only_run())["result"] > 0.5 and list(project.only_run().glob("checkpoints/best-*.shards"))


def test_export_writes_a_plain_runs_weights_and_names_the_choices(subject):
    subject.run("+exp=subject")
    folder = subject.only_run()
    for choice, name in (("best", "best.pt"), ("12", "step-12.pt")):
        subject.run("export", folder, "--checkpoint", choice, "-o", "weights.safetensors")
        assert_same(
            load_file(subject.dir / "weights.safetensors"), dict(torch.load(folder / "checkpoints" / name)["model"])
        )
    assert "Available: model" in subject.refused("export", folder, "--name", "net", "-o", "x.pt")
    assert "has no checkpoint 3" in subject.refused("export", folder, "--checkpoint", "3", "-o", "x.pt")
    assert ".safetensors or .pt" in subject.refused("export", folder, "-o", "x.bin")


@slow
def test_load_best_gives_each_rank_its_own_state(project):
    code = """
        import torch
        def main(run):
            own = torch.zeros(1)
            run.track(own=own)
            for step in run.steps(3):
                own += run.rank + 1
                run.log(score=abs(step - 1))
            run.load_best()
            return {f"rank{run.rank}": own.item()}
    """
    project.experiment("own", code, "checkpoint: {monitor: score, mode: min}")
    run_ranks(project, 2, "+exp=own")
    assert record(project.only_run())["result"] == {"rank0": 2, "rank1": 4}
