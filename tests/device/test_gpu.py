"""What only a real card can show, besides `make test-gpu`. Every test skips without one."""

import json

import pytest
import torch
from project import assert_same_run, record, rows, run_ranks, wait_for

# Unlike is_available(), this does not start CUDA in the tests' own process.
pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a CUDA card")

RECURRENT = """
    import os, signal, torch

    def main(run):
        lstm = torch.nn.LSTM(8, 32, num_layers=2, dropout=0.5).to(run.device)
        optimizer = torch.optim.AdamW(lstm.parameters())
        run.track(lstm=lstm, optimizer=optimizer)
        assert torch.backends.cudnn.is_acceptable(lstm.weight_ih_l0)
        for step in run.steps(10):
            loss = lstm(torch.randn(12, 4, 8, device=run.device))[0].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            if str(step) == os.environ.get("STOP_AT"):
                os.kill(os.getpid(), signal.SIGTERM)
"""
WHICH_CARD = """
    import pathlib, time, torch

    def main(run):
        torch.zeros(1, device=run.device)
        pathlib.Path(f"held-{run.cfg.seed}").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.05)
        return f"GPU-{torch.cuda.get_device_properties(run.device).uuid}"
"""


def uuids(project):
    found = [card["uuid"] for card in json.loads(project.run("gpus", "--json", fresh=True).out)]
    if not all(uuid.startswith("GPU-") for uuid in found):
        pytest.skip("needs whole cards, not MIG slices")
    return found


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_the_stock_trainer_resumes_exactly_at_each_precision(project, precision):
    command = ["+exp=digits", "model=cnn", f"precision={precision}", "batch_size=64", "accumulate=2"]
    assert "Exact: " in project.run("verify", *command, "clip_grad_norm=1", "device=cuda", fresh=True).out


def test_cudnn_lstm_dropout_resumes_exactly(project):
    project.experiment("x", RECURRENT)
    project.run("+exp=x", "device=cuda", "directory.root=unstopped", fresh=True)
    project.run("+exp=x", "device=cuda", env={"STOP_AT": 4}, code=143, fresh=True)
    assert "Resuming at step 5" in project.run("+exp=x", "device=cuda", fresh=True).out
    assert len(rows(project.only_run())) == 10
    assert_same_run(project.only_run(), project.only_run("unstopped"))


def test_the_card_that_is_asked_for_is_the_card_that_is_used(project):
    project.experiment("x", WHICH_CARD)
    project.write("go", "")
    cards = uuids(project)
    project.run("+exp=x", f"device.gpus={cards[-1]}", "directory.root=named", fresh=True)
    project.run("+exp=x", "device.gpus=0", env={"CUDA_VISIBLE_DEVICES": ",".join(reversed(cards))}, fresh=True)
    assert record(project.only_run("named"))["result"] == record(project.only_run())["result"] == cards[-1]
    project.run("+exp=x", "seed=1", f"device.gpus={len(cards)}", code=2, fresh=True)


def test_runs_that_start_together_take_a_card_each(project):
    project.experiment("x", WHICH_CARD)
    cards = uuids(project)
    started = [project.start("+exp=x", f"seed={seed}", fresh=True) for seed in range(len(cards))]
    wait_for(lambda: len(list(project.dir.glob("held-*"))) == len(cards))
    listed = json.loads(project.run("gpus", "--json", fresh=True).out)
    assert [len(card["claims"]) for card in listed] == [1] * len(cards)
    project.write("go", "")
    assert [process.wait().code for process in started] == [0] * len(cards)
    assert sorted(record(folder)["result"] for folder in project.runs()) == sorted(cards)


two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")


@two_cards
@pytest.mark.parametrize("command", [["+exp=gpt", "eval_every=2"], ["+exp=digits", "model=cnn", "+fsdp=true"]])
def test_two_cards_resume_exactly_over_nccl(project, command):
    assert "Exact: " in project.run("verify", *command, "device=cuda", "--ranks=2", "--steps=4", fresh=True).out


@two_cards
def test_the_first_rank_has_the_lower_card(project):
    project.experiment("x", "def main(run):\n    return 0")
    run_ranks(project, 2, "+exp=x", "device=cuda")
    (_, first), (_, second) = record(project.only_run())["hardware"]["layout"]
    assert first < second


@two_cards
def test_a_script_that_leaves_its_claimed_card_is_told(project):
    project.write(
        "train.py",
        """
        import time, torch, runner
        @runner.main(version_base=None)
        def main(cfg):
            kept = torch.ones(1, device="cuda:0")
            time.sleep(6)
        main()
        """,
    )
    project.script = "train.py"
    assert "computes on cuda:0" in project.run("runner.device.gpus=1", fresh=True).err


def test_frozen_weights_on_a_card_are_left_out_and_the_resume_is_exact(project):
    project.experiment("x", RECURRENT)
    project.edit(
        "experiments/x.py",
        "optimizer = ",
        "base = torch.nn.Linear(8, 8).requires_grad_(False).cuda()\n    optimizer = ",
    )
    project.edit("experiments/x.py", "lstm=lstm,", "lstm=lstm, base=base,")
    assert "Exact: " in project.run("verify", "+exp=x", "device=cuda", "checkpoint.frozen=skip", fresh=True).out


CAPTURED = """
    import os, torch

    def main(run):
        model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1)).to(run.device)
        optimizer, x = torch.optim.Adam(model.parameters(), capturable=True), torch.ones(4, 8, device=run.device)

        def update():
            model(x).square().mean().backward()
            optimizer.step()

        with torch.cuda.stream(torch.cuda.Stream()):
            update()
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            update()
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(6):
            x.normal_()
            graph.replay()
            if str(step) == os.environ.get("STOP_AT"):
                run.stop()
"""


def test_a_step_that_is_one_graph_resumes_exactly(project):
    project.experiment("x", CAPTURED)
    project.run("+exp=x", "device=cuda", "directory.root=unstopped")
    project.run("+exp=x", "device=cuda", env={"STOP_AT": 2}, code=75)
    project.run("+exp=x", "device=cuda")
    assert_same_run(project.only_run(), project.only_run("unstopped"))


GRAPHED_BACKWARD = """
    import copy, torch

    def main(run):
        plain, data = torch.nn.Linear(8, 8).to(run.device), torch.randn(20, 8)
        model = torch.cuda.make_graphed_callables(copy.deepcopy(plain), (torch.ones(4, 8, device=run.device),))
        run.track(model=model)
        for _, batch in run.enumerate(run.loader("train", data, 20, microbatches=5)):
            for x in batch:
                model(x).square().mean().backward()
        plain(data.to(run.device)).square().mean().backward()
        torch.testing.assert_close(model.weight.grad, plain.weight.grad)
"""
BATCHES = """
    import torch

    class Refilled(torch.utils.data.Dataset):
        def __init__(self, pins):
            self.buffer = torch.zeros(1024, pin_memory=pins)
        def __len__(self):
            return 6
        def __getitem__(self, index):
            return self.buffer.fill_(index), torch.tensor([index]).expand(3, 2**14)

    def main(run):
        for number, keys in enumerate([{"num_workers": 0}, {"num_workers": 0, "pin_memory": False}, {"num_workers": 1}]):
            loader = run.loader(f"train{number}", Refilled(not keys["num_workers"]), None, **keys)
            torch.cuda._sleep(10**9)  # The copies wait behind this.
            for index, (filled, expanded) in enumerate(list(loader)):
                assert expanded.unique().tolist() == [index] and (keys["num_workers"] or filled.unique().tolist() == [index])
"""
DEFAULT_DEVICE = """
    import torch

    def main(run):
        torch.set_default_device(run.device)
        model = torch.nn.Linear(4, 1)
        optimizer, train = torch.optim.Adam(model.parameters()), run.loader("train", [1.0, 2, 3, 4] * 2, 4, True)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(4):
            model(train.next().float() + torch.randn(4)).sum().backward()
            optimizer.step()
"""


@pytest.mark.parametrize("code", [GRAPHED_BACKWARD, BATCHES], ids=["a graphed backward", "reused and expanded batches"])
def test_what_would_be_overwritten_is_copied_first(project, code):
    project.experiment("x", code)
    project.run("+exp=x", "device=cuda")
    assert record(project.only_run())["status"] == "finished"


def test_synchronised_batch_norm_is_refused_with_microbatches(project):
    project.experiment(
        "x", GRAPHED_BACKWARD.replace("model=model", "model=model, norm=torch.nn.SyncBatchNorm(8).cuda()")
    )
    refused = project.run("+exp=x", "device=cuda", code=None)
    assert refused.code and "SyncBatchNorm mixes" in refused.err


def test_a_run_whose_default_device_is_the_card_resumes_exactly(project):
    project.experiment("x", DEFAULT_DEVICE)
    assert "Exact: " in project.run("verify", "+exp=x", "device=cuda", "--steps=2", fresh=True).out


ONE_CARD = """
    import contextlib, os, torch

    class Shared:
        def __init__(self, **keys): ...

        @contextlib.contextmanager
        def acquire(self, local_rank=None):
            yield torch.device("cuda", 0), "one card for all ranks"

    os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"  # NCCL refuses two ranks of one host on a card.
"""
OVER_NCCL = """
    import os, torch, torch.distributed as dist, runner
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    @runner.main(version_base=None)
    def main(cfg, run):
        assert os.environ["NCCL_NVLS_ENABLE"] == "0"
        dist.init_process_group("nccl" if cfg.kind == "microbatches" else "cpu:gloo,cuda:nccl")
        model = torch.nn.Sequential(torch.nn.Linear(2048, 4096), torch.nn.Linear(4096, 1))
        if cfg.kind == "offload":
            fully_shard(model, offload_policy=CPUOffloadPolicy())
        else:
            model.to(run.device).register_buffer("on_the_cpu", torch.ones(1))
        scale = torch.ones((), requires_grad=True)
        optimizer = torch.optim.Adam([*model.parameters(), scale], foreach=False)
        parts = {"microbatches": 2} if cfg.kind == "microbatches" else {}
        train = run.loader("train", torch.randn(24, 2048), 4, True, **parts)
        run.track(model=model, optimizer=optimizer, scale=scale)
        torch.cuda.reset_peak_memory_stats()
        for step in run.steps(4):
            if step == 2 and "RESUMED" in os.environ and cfg.kind == "offload":
                assert torch.cuda.max_memory_allocated() < 2**20
            for x in train.next() if parts else [train.next()]:
                (model(x).square().mean() * (scale if parts else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(total=sum(getattr(p, "to_local", p.detach)().double().sum().item() for p in model.parameters()))
            if str(step) == os.environ.get("STOP_AT"):
                run.stop()
    main()
"""


@pytest.mark.parametrize("kind", ["microbatches", "offload"])
def test_two_ranks_on_one_card_resume_over_a_group_of_their_own(project, kind):
    project.write("train.py", OVER_NCCL)
    project.write("one_card.py", ONE_CARD)
    project.script, env = "train.py", {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    command = f"+kind={kind}", "runner.device._target_=one_card.Shared"
    run_ranks(project, 2, *command, "runner.directory.root=unstopped", env=env)
    run_ranks(project, 2, *command, env=env | {"STOP_AT": 1}, codes=75)
    run_ranks(project, 2, *command, env=env | {"RESUMED": 1})
    assert rows(project.only_run()) == rows(project.only_run("unstopped"))


RUNNING_SUM = """
    import torch

    def main(run):
        torch.compiler.reset()
        x = torch.randn(2**24, device=run.device)
        scans = lambda x, y: (x.cumsum(0), y.cumprod(0), y.logcumsumexp(0))
        given = x, 1 + x[: 2**19] / 1e4
        first = scans(*given)
        for each in (scans, torch.compile(scans)):
            assert all(all(map(torch.equal, each(*given), first)) for _ in range(20))
"""


def test_a_long_scan_has_the_same_bits_each_time_also_when_compiled(project):
    project.experiment("x", RUNNING_SUM)
    project.run("+exp=x", "device=cuda", fresh=True)
    assert record(project.only_run())["status"] == "finished"


COUNTING = """
    import torch

    def main(run):
        x, graph = torch.randn(999, device=run.device), torch.cuda.CUDAGraph()
        count = lambda: torch.histc(x, 7, -1, 2)
        compiled = torch.compile(count, fullgraph=True, backend="aot_eager")()
        with torch.cuda.graph(graph):
            captured = count()
        graph.replay()
        assert compiled.tolist() == captured.tolist() == torch.histc(x.cpu(), 7, -1, 2).tolist()
"""


def test_histc_can_be_compiled_and_captured(project):
    project.experiment("x", COUNTING)
    project.run("+exp=x", "device=cuda")
    assert record(project.only_run())["status"] == "finished"
