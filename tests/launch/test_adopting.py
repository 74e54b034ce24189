"""`@runner.main` in a project that was written for `@hydra.main`."""

import json
import os
import re
import shlex
import shutil
import signal
import sys

import pytest
import torch
from project import LOOPBACK, ROOT, TRAINERS, Project, assert_same_run, free_port, record, run_ranks, wait_for

ADOPTED = ROOT / "tests/adopted"
slow = pytest.mark.slow


def adopt(project):
    shutil.copytree(ADOPTED, project.dir, dirs_exist_ok=True)
    project.script = "src/train.py"
    return project


@pytest.fixture
def adopted(project):
    return adopt(project)


@pytest.fixture(scope="module")
def unstopped(tmp_path_factory):
    project = adopt(Project(tmp_path_factory.mktemp("unstopped")))
    assert "Warning" not in project.run().text
    return project.only_run()


def script(project, body, config="lr: 0.1", head="", takes="cfg"):
    lines = "\n".join(f"    {line}" for line in body.strip("\n").split("\n"))
    top = f"import os, signal, sys, time\nfrom pathlib import Path\nimport torch, runner\n{head}\n"
    decorator = '@runner.main(version_base=None, config_path="conf", config_name="config")'
    project.write(
        "train.py", f"{top}{decorator}\ndef main({takes}):\n{lines}\nif __name__ == '__main__':\n    main()\n"
    )
    project.write("conf/config.yaml", config)
    project.script = "train.py"


def printed_command(text):
    return shlex.split(re.findall(r"^  python \S+\.py (.*)$", text, re.MULTILINE)[-1])


@pytest.mark.parametrize(
    "line",
    [
        "",
        "model=wide logger=board device=server checkpoint=false resume=always name=x seed=null",
        "experiment=long optimizer.kind=Adam optimizer.lr=1 +model.depth=2 ~logger.every tags=[c]",
        "-m model=mlp,wide optimizer.lr=0.1,0.2 hydra.job.config.override_dirname.exclude_keys=[model]",
        "--config-name grid later=1",
        pytest.param("hydra.job.chdir=true hydra.job.name=other +hydra.job.env_set.SET=yes", marks=slow),
        pytest.param("-m model=glob(*) epochs=range(1,3) 'owner=\"a,b\"' hydra.output_subdir=null", marks=slow),
        pytest.param("-m hydra/launcher=joblib hydra.launcher.n_jobs=2 seed=1,2", marks=slow),
        pytest.param("-m hydra/launcher=submitit_local seed=1,2", marks=slow),
        pytest.param(
            "-m hydra/launcher=basic +model@logger.extra=wide seed=1,2 hydra/job_logging=disabled", marks=slow
        ),
    ],
)
def test_the_function_gets_what_hydra_gives_it(adopted, tmp_path, line):
    adopted.script, seen = "src/look.py", {}
    for under in ("hydra", "runner"):
        (tmp_path / under).mkdir()
        env = {"UNDER": under, "SEEN": tmp_path / under, "SHAPES_OWNER": "me", "PYTHONPATH": adopted.dir / "src"}
        env["PYTHONPATH"] = os.pathsep.join([str(env["PYTHONPATH"]), *os.environ.get("PYTHONPATH", "").split(":")])
        fresh = "joblib" in line or "submitit" in line
        result = adopted.run(*shlex.split(line), env=env, fresh=fresh)
        assert result.out.endswith("after main\n")
        seen[under] = sorted(path.read_text() for path in (tmp_path / under).iterdir())
    assert list(map(json.loads, seen["runner"])) == list(map(json.loads, seen["hydra"])) != []
    assert [record(folder)["status"] for folder in adopted.runs()] == ["finished"] * len(seen["hydra"])


def test_hydras_flags_show_the_projects_own_config(adopted):
    adopted.script = "src/look.py"
    for flags in (["--cfg", "job"], ["--cfg", "job", "-p", "model", "model=wide"]):
        shown = [adopted.run(*flags, env={"UNDER": under}).out for under in ("hydra", "runner")]
        assert shown[0] == shown[1]
    assert not (adopted.dir / "runs").exists()


def test_a_killed_script_resumes_exactly_and_a_finished_one_is_skipped(adopted, unstopped):
    adopted.run("runner.checkpoint.every_steps=1", env={"KILL": "1,3"}, code=-9)
    stopped = adopted.run(env={"TERM": "2,1"}, code=143)
    assert "saved at epoch 2, batch 2" in stopped.err
    adopted.edit("conf/model/mlp.yaml", "half: 4", "half: 5")
    adopted.edit("src/shapes/nets.py", "dropout=0.1", "dropout=0.9")
    adopted.edit("src/train.py", "-1, 1, 72", "-2, 2, 72")
    assert "Warning" not in adopted.run(*printed_command(stopped.err)).text
    folder = adopted.only_run()
    assert_same_run(folder, unstopped)
    titles = re.findall(r"title (.*)", (folder / "train.log").read_text())
    assert len(titles) == 3 and len(set(titles)) == 1
    for name in ("src/train.py", "src/shapes/nets.py", "conf/model/mlp.yaml"):
        assert (folder / "code" / name).read_text() == (ADOPTED / name).read_text()
    refusal = adopted.refused("model.half=4")
    assert "src/shapes/nets.py, src/train.py" in refusal and "  runner.code=saved" in refusal
    assert "has finished already" in adopted.run("model.half=4", "runner.code=saved").out
    assert not (adopted.dir / "outputs").exists()


def test_the_commands_work_from_the_script(adopted):
    adopted.run("-m", "seed=1,2", "epochs=2", "runner.checkpoint.monitor=loss", "runner/device=cpu")
    first, _ = adopted.runs()
    assert first.parent.name == "train" and first.name.startswith("checkpoint.monitor=loss,epochs=2,seed=1-")
    assert "seed     1" in (first / "run.log").read_text()
    assert len(json.loads(adopted.run("ls", "--json").out)) == 2
    assert json.loads(adopted.run("eval", first, "--json").out)["result"] == record(first)["result"]
    adopted.run(f"runner.resume={first}", "epochs=3", "logger=board")
    (child,) = (folder for folder in adopted.runs() if record(folder)["parent"])
    assert record(child)["params"]["logger.project"] == "shapes" and "logger.every" not in record(child)["params"]
    adopted.script = None
    assert "python src/train.py runner.resume=" in adopted.refused(f"resume={first}").replace("'", "")
    assert "python src/train.py eval" in adopted.refused("eval", first)


@slow
def test_verify_works_from_the_script(adopted):
    assert "Exact:" in adopted.run("verify", "--steps", "2", "--inner", "2", "--config-name=train", "model=wide").out
    assert not (adopted.dir / "runs").exists()


def test_mistaken_settings_are_refused_in_the_scripts_words(adopted):
    assert "runner/device=NAME" in adopted.refused("runner.device=cpu")
    assert "runner.checkpoint.monitor" in adopted.refused("runner.checkpoint.monitr=loss")
    assert "runner.checkpoint.mode cannot be 'up'" in adopted.refused("runner.checkpoint.mode=up")
    assert "optimizer.lr" in adopted.refused("optimizer.lr=fast")
    assert "write runner.overwrite=true" in adopted.refused("overwrite=true")
    assert "write runner/loader=plain" in adopted.refused("loader=plain")


def test_settings_may_stand_in_the_config_or_beside_a_key_of_our_name(project):
    script(project, "return list(cfg)", "lr: 0.1\nrunner: {name: mine, directory: {root: out}}")
    project.run()
    assert record(project.only_run("out/mine"))["result"] == ["lr"]
    project.write("conf/config.yaml", "runner: {_target_: my.Runner, episodes: 1}")
    project.run("runner.episodes=2", "runner.name=theirs")
    found = record(project.only_run("runs/theirs"))
    assert found["result"] == ["runner"] and found["params"]["runner.episodes"] == 2


def test_random_numbers_drawn_on_import_are_seeded(project):
    script(project, "return [DATA, torch.rand(1).item()]", head="DATA = torch.rand(1).item()")
    for name in ("a", "b"):
        project.run(f"runner.name={name}")
    project.run("runner.name=c", "runner.seed=1")
    a, b, c = (record(folder)["result"] for folder in project.runs())
    assert a == b and a[0] != c[0] and a[1] != c[1]


def test_callbacks_and_exits_are_as_under_hydra(project):
    project.write(
        "hooks.py",
        """
        from hydra.experimental.callback import Callback
        class Note(Callback):
            def on_run_start(self, config, **kw): open(f"{config.hydra.run.dir}/notes", "a").write("start ")
            def on_job_end(self, config, job_return, **kw):
                open(f"{config.hydra.runtime.output_dir}/notes", "a").write(str(job_return.return_value))
            def on_multirun_end(self, config, **kw): print("swept")
        """,
    )
    config = "status: null\nhydra: {callbacks: {note: {_target_: hooks.Note}}}"
    script(project, "return 7 if cfg.status is None else sys.exit(cfg.status)", config)
    project.run()
    assert (project.only_run() / "notes").read_text() == "start 7"
    assert "swept" in project.run("-m", "status=0,3", code=1).out
    assert [record(folder)["status"] for folder in project.runs()] == ["finished", "finished", "failed"]


OWN_SAVES = """
path = Path("checkpoints/latest.pt")
done = torch.load(path) if path.exists() else 0
path.parent.mkdir(exist_ok=True)
stop = []
if os.environ.get("HANDLES"):
    signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
for step in range(done, 6):
    if str(step) == os.environ.get("TERM"):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)
    if stop:
        break
    print(step, file=open("metrics.jsonl", "a"), flush=True)
    torch.save(step + 1, path)
"""


def test_a_function_with_its_own_checkpoints_goes_on_from_them(project):
    script(project, OWN_SAVES, "hydra: {job: {chdir: true}}")
    stopped = project.run(env={"TERM": 2}, code=143)
    assert "The runner saved nothing" in stopped.err and "saved at" not in stopped.err
    project.run(env={"TERM": 4, "HANDLES": 1}, code=143)
    folder = project.only_run()
    assert record(folder)["status"] == "stopped"
    project.edit("train.py", "range(done, 6)", "range(done, 7)")
    assert "has changed since: train.py" in project.refused()
    project.run("runner.code=current")
    assert "so it has resumed by itself" in record(folder)["inexact"][0]
    assert (folder / "metrics.jsonl").read_text().split() == list("0123456")
    project.run("runner.overwrite=true", env={"TERM": 1}, code=143)
    assert (folder / "metrics.jsonl").read_text().split() == ["0"]
    assert (folder / ".earlier-1/metrics.jsonl").read_text().split() == list("0123456")
    assert "takes no `run`" in project.refused("verify")
    assert "takes no `run`" in project.refused(f"runner.init_from={folder}")


@slow
def test_a_fresh_process_fixes_the_hash_seed_and_spawned_jobs_find_the_script(adopted, unstopped):
    adopted.run("-m", "seed=3", "hydra.launcher.start_method=spawn", "runner.device.threads=2", fresh=True)
    assert_same_run(adopted.runs()[0], unstopped)
    script(adopted, "return list({'a', 'b', 'c', 'd', 'e', 'f'})", head="os.chdir('conf')", takes="cfg, run")
    adopted.run("runner.name=a", fresh=True)
    adopted.run("runner.name=b", command=[sys.executable, "-m", "train"], env={"PYTHONHASHSEED": 0})
    first, second = (record(folder)["result"] for folder in adopted.runs("conf/runs"))
    assert first == second


@pytest.mark.parametrize(
    "start", [None, *(pytest.param(each, marks=slow) for each in ("-m train", "{project}/train.py"))]
)
def test_a_top_that_runs_again_begins_in_the_folder_that_the_command_was_given_in(project, start):
    head = "os.chdir('conf'); drawn = torch.rand(1).item()"  # The draw has the script loaded again.
    script(project, "return [os.getcwd(), drawn]", head=head, takes="cfg, run")
    project.run(command=start and [sys.executable, *(each.format(project=project.dir) for each in start.split())])
    drawn = torch.rand(1, generator=torch.Generator().manual_seed(0)).item()
    assert record(project.only_run("conf/runs"))["result"] == [str(project.dir / "conf"), drawn]


@slow
def test_a_spawned_job_of_a_script_that_changes_folder_ends_up_in_the_same_one(project):
    script(project, "return os.getcwd()", head="os.chdir('conf')")
    project.run("-m", "lr=1", "hydra.launcher.start_method=spawn", fresh=True)
    assert record(project.only_run("conf/runs"))["result"] == str(project.dir / "conf")


def test_the_printed_command_resumes_a_script_that_changes_folder(project):
    body = "s = run.state(n=0)\nfor step in run.steps(4):\n    s.n += 1\n    step == 1 and run.stop()\nreturn s.n"
    script(project, body, head="os.chdir('conf')", takes="cfg, run")
    stopped = project.run(code=75).err
    assert "\n  python train.py " in stopped
    assert "result: 4" in project.run(*printed_command(stopped)).out


def test_a_script_that_is_edited_just_after_its_start_runs_as_its_copy_reads(project):
    edit = "Path(__file__).write_text(Path(__file__).read_text().replace('return ' + '1', 'return 2'))"
    script(project, "return 1", head=f"time.sleep(0.05); {edit}")
    project.run()
    assert "return 2" in (project.only_run() / "code/train.py").read_text()
    assert record(project.only_run())["result"] == 2


@slow
def test_two_ranks_of_a_script_resume_exactly(adopted):
    run_ranks(adopted, 2, "runner.name=whole")
    run_ranks(adopted, 2, "runner.name=stopped", env={"TERM": "1,1"}, codes=143)
    run_ranks(adopted, 2, "runner.name=stopped")
    assert_same_run(*adopted.runs())


@slow
def test_a_script_makes_its_own_process_group_under_torchrun(project):
    body = 'dist.init_process_group("gloo")\nx = torch.ones(1)\ndist.all_reduce(x)\ndist.destroy_process_group()\n'
    script(project, body + "return x.item()", head="import torch.distributed as dist")
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    project.run(command=[sys.executable, "-m", "torch.distributed.run", *place, "train.py"], env=LOOPBACK)
    assert record(project.only_run())["result"] == 2


NOTING = """
def note(step):
    print(step, file=open("steps", "a"), flush=True)
    if str(step) == os.environ.get("WAIT"):
        time.sleep(60)
"""
LIGHTNING = """
import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)
    def training_step(self, x):
        self.global_rank or note(self.global_step)
        return self.line(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
def make(cfg):
    return Net(), torch.utils.data.DataLoader(torch.ones(4, 1), 2)
"""
LIGHTNING_RESUMES = """
@runner.main(version_base="1.3", config_path="conf", config_name="config")
def main(cfg, run):
    model, loader = make(cfg)
    saving = ModelCheckpoint(run.dir / "lightning", save_last=True)
    last = run.dir / "lightning/last.ckpt"
    devices = [run.device.index] if run.device.type == "cuda" else 1
    trainer = L.Trainer(default_root_dir=run.dir, max_epochs=cfg.epochs, devices=devices, callbacks=[saving])
    trainer.fit(model, loader, ckpt_path=last if last.exists() else None)
"""
HUGGING_FACE = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint
def make(cfg):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
    model.register_forward_hook(lambda *_: note("step"))
    model.register_forward_hook(lambda *_: note(5) if "WAIT" in os.environ and len(open("steps").read()) > 25 else None)
    return model, [{"input_ids": [1, 2], "labels": [1, 2]}] * 16
@runner.main(version_base="1.3", config_path="conf", config_name="config")
def main(cfg, run):
    model, dataset = make(cfg)
    arguments = TrainingArguments(
        str(run.dir), num_train_epochs=cfg.epochs, save_strategy="epoch", seed=torch.initial_seed(), report_to=[]
    )
    trainer = Trainer(model, arguments, train_dataset=dataset)
    return trainer.train(resume_from_checkpoint=get_last_checkpoint(run.dir)).training_loss
"""


@slow
@pytest.mark.parametrize("code", [LIGHTNING + LIGHTNING_RESUMES, HUGGING_FACE], ids=["L", "HF"])
def test_a_trainer_that_is_not_attached_goes_on_from_its_own_checkpoint_and_is_marked(project, code):
    script(project, "", "epochs: 4")
    project.write("train.py", f"import os, time, torch, runner\n{NOTING}{code}\nmain()\n")
    project.libraries = TRAINERS
    steps = project.dir / "steps"
    process = project.start(env={"WAIT": 5})
    wait_for(lambda: process.code is not None or (steps.exists() and "5" in steps.read_text()))
    os.kill(process.pid, signal.SIGTERM)
    stopped = process.wait()
    assert stopped.code == 143 and "The runner saved nothing" in stopped.err, stopped.text
    steps.unlink()
    assert not record(project.only_run()).get("inexact")
    assert "up to your trainer" in project.run().out and "finished*" in project.run("ls").out
    assert len(steps.read_text().split()) == 4 and record(project.only_run())["status"] == "finished"


@slow
def test_lightning_starts_its_own_ranks_in_the_one_run(project):
    body = """
folder = HydraConfig.get().runtime.output_dir
trainer = L.Trainer(default_root_dir=folder, max_epochs=1, accelerator="cpu", devices=2, strategy="ddp")
first = torch.rand(1).item()
trainer.fit(*make(cfg))
Path(folder, f"rank{trainer.global_rank}").write_text(f"{cfg.lr} {first}")
"""
    script(project, body, head=f"from hydra.core.hydra_config import HydraConfig\n{NOTING}{LIGHTNING}")
    project.run("lr=0.5", fresh=True, env=LOOPBACK)
    folder = project.only_run()
    wait_for((folder / "rank1").exists)
    assert (folder / "rank0").read_text() == (folder / "rank1").read_text()
