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
    start_ranks,
    tracked,
    wait_for,
)

slow = pytest.mark.slow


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


@pytest.mark.parametrize(
    ("count", "form"), [(2, ()), pytest.param(3, ("form=epochs", "length=8"), marks=slow)], ids=str
)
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


@slow
def test_a_signal_to_one_rank_saves_and_stops_them_all(subject, unstopped):
    results = run_ranks(subject, 3, *ON_ONE_THREAD, env={"STOP": "SIGTERM@4@2"}, codes=143)
    assert (record(subject.only_run())["status"], record(subject.only_run())["step"]) == ("stopped", 5)
    assert "on 3 ranks again:\n  torchrun --nproc-per-node=3 -m runner resume=" in results[0].err
    assert "Resuming at step 5 of 12" in run_ranks(subject, 3, *ON_ONE_THREAD)[0].out
    assert_same_run(subject.only_run(), unstopped(3))


@slow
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


@slow
def test_the_command_stop_saves_all_ranks_and_outlasts_a_restart(subject, unstopped):
    job = {"TORCHELASTIC_RUN_ID": "job"}
    ranks = start_ranks(subject, 2, *ON_ONE_THREAD, env=job | {"HOLD": 3})
    wait_for(lambda: len(list(subject.dir.glob("held-*"))) == 2)
    stop = subject.start("stop", record(subject.only_run())["id"][:8])
    wait_for(lambda: "Asked by the command `stop`" in ranks[0].text)
    (subject.dir / "go").touch()
    assert [each.wait().code for each in (*ranks, stop)] == [75, 75, 0] and "stopped at 4/12" in stop.text
    run_ranks(subject, 2, *ON_ONE_THREAD, env=job | {"TORCHELASTIC_RESTART_COUNT": 1}, codes=75)
    run_ranks(subject, 2, *ON_ONE_THREAD)
    assert_same_run(subject.only_run(), unstopped(2))


@slow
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


@pytest.mark.parametrize("launcher", [pytest.param("torchrun", marks=slow), "none"])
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


@slow
def test_a_changed_number_of_ranks_is_refused_and_changes_nothing(subject):
    run_ranks(subject, 2, *ON_ONE_THREAD, env={"STOP": "SIGTERM@4"}, codes=143)
    before = subject.files()
    assert "saved by 2 rank(s)" in subject.run(*ON_ONE_THREAD, code=2).err
    results = run_ranks(subject, 3, *ON_ONE_THREAD, codes=2)
    assert "saved by 2 rank(s), and cannot go on exactly with 3" in results[0].err
    assert not any("Traceback" in result.text for result in results)
    assert subject.files() == before
    subject.run(*ON_ONE_THREAD, f"init_from={subject.only_run()}@5")


@slow
def test_a_finished_run_is_not_trained_again_and_one_process_evaluates_it(subject):
    run_ranks(subject, 2, *ON_ONE_THREAD)
    before = subject.files()
    first, second = run_ranks(subject, 2, *ON_ONE_THREAD)
    assert "finished already" in first.out and not second.text
    assert subject.files() == before
    scored = float(subject.run("eval", subject.only_run()).out.rpartition("result: ")[2].split()[0])
    assert scored == pytest.approx(record(subject.only_run())["result"], abs=0.2)  # Its noise is keyed by batch.


@slow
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


@slow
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


@slow
def test_logging_on_one_rank_alone_names_the_remedy(project):
    code = """
        def main(run):
            for step in run.steps(3):
                if run.rank == 0:
                    run.log(a=1)
    """
    project.experiment("x", code)
    assert "not under `if run.rank == 0`" in run_ranks(project, 2, "+exp=x", codes=1)[0].err


@slow
def test_ranks_with_different_commands_are_refused(subject):
    first, _ = run_ranks(subject, 2, *ON_ONE_THREAD, "seed={rank}", codes=2)
    assert "RANK=0 WORLD_SIZE=1" in first.err
    assert not (subject.dir / "runs").exists()


@slow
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
@slow
def test_an_environment_that_describes_no_group_is_refused(subject, env, message):
    assert message in subject.refused(*ON_ONE_THREAD, env=env)


@slow
def test_a_port_that_is_taken_is_refused(subject):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": taken.getsockname()[1]}
        assert "MASTER_PORT" in subject.refused(*ON_ONE_THREAD, env={"RANK": 0, "WORLD_SIZE": 2} | place)


@slow
def test_a_local_sweep_under_torchrun_is_refused(subject):
    assert "tasks_per_node" in run_ranks(subject, 2, "-m", *ON_ONE_THREAD, "seed=0,1", codes=2)[0].err


@pytest.mark.parametrize(
    ("seeding", "env", "expected"),
    [("exact", {}, "0"), ("fast", {}, None), ("warn", {"NCCL_NVLS_ENABLE": "1"}, "1")],
)
@slow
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


@slow
def test_reentrant_checkpointing_is_named_and_both_remedies_work_in_silence(project):
    project.experiment("x", CHECKPOINTED, "reentrant: true\nddp: {}")
    failed = run_ranks(project, 2, "+exp=x", "device=cpu", codes=1)
    assert any("use_reentrant=False" in result.err and "Reentrant activation" in result.err for result in failed)
    for remedy in ("reentrant=false", "+ddp.find_unused_parameters=false"):
        for result in run_ranks(project, 2, "+exp=x", "device=cpu", remedy):
            assert "find_unused_parameters=True" not in result.text
