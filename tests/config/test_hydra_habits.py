"""What plain Hydra reads one way, `python -m runner` reads the same way."""

import re
import shlex
import sys

import pytest
from project import record

ECHO = "def main(run):\n    return {key: str(run.cfg[key]) for key in run.cfg if key in run.cfg.get('show', '')}\n"


def result(project):
    return record(max(project.runs(), key=lambda folder: record(folder)["times"]["created"]))["result"]


@pytest.mark.parametrize("key", ["model", "data", "optimizer", "scheduler"])
def test_a_users_key_wins_over_a_bundled_group_of_its_name(project, key):
    project.experiment("own", ECHO, f"{key}: resnet18\nshow: {key}")
    project.run("+exp=own", f"{key}=resnet50")
    assert result(project) == {key: "resnet50"}
    project.run("-m", "+exp=own", f"++{key}=mlp,cosine")
    assert sorted(record(folder)["params"][key] for folder in project.runs()) == ["cosine", "mlp", "resnet50"]


def test_a_tree_with_our_keys_is_pointed_to_the_decorator(project):
    project.write("configs/config.yaml", "device: cuda\ncheckpoint: true")
    assert "@runner.main" in project.refused("device=cpu")


def test_configs_init_registers_resolvers_and_schemas_and_sets_variables(project):
    code = "import os\nos.environ['PLACE'] = 'late'\ndef main(run):\n    return [run.cfg.n, run.cfg.place]\n"
    project.experiment("own", code, "n: ${twice:2}\nplace: ${oc.env:PLACE,default}")
    assert "configs/__init__.py" in project.refused("+exp=own")
    assert "The config has read PLACE" in project.refused("+exp=own", "n=1")
    project.write("experiments/kinds.py", "import dataclasses\n@dataclasses.dataclass\nclass Net:\n    width: int = 1")
    project.write(
        "configs/__init__.py",
        """
        import os
        from hydra.core.config_store import ConfigStore
        from omegaconf import OmegaConf
        from experiments.kinds import Net
        os.environ["PLACE"] = "late"
        OmegaConf.register_new_resolver("twice", lambda n: 2 * n)
        ConfigStore.instance().store("small", Net, group="net")
        """,
    )
    project.edit("experiments/own.py", "run.cfg.place]", "run.cfg.place, repr(OmegaConf.to_object(run.cfg.net))]")
    project.edit("experiments/own.py", "import os", "import os\nfrom omegaconf import OmegaConf")
    assert "Warning" not in project.run("+exp=own", "+net=small", "net.width=3").err
    assert result(project) == [4, "late", "Net(width=3)"]
    assert "net.width" in project.refused("+exp=own", "+net=small", "net.width=wide")
    project.edit("experiments/kinds.py", "= 1", "= 1\n    depth = 2")
    assert "experiments/kinds.py" in project.refused("+exp=own", "+net=small", "net.width=3")


def test_a_schema_that_cannot_be_imported_keeps_its_types(project):
    made = """
        import dataclasses
        from hydra.core.config_store import ConfigStore
        def register():
            @dataclasses.dataclass
            class Net:
                width: float = 1.0
                version: str = "a"
            ConfigStore.instance().store("small", Net, group="net")
        register()
    """
    project.write("configs/__init__.py", made)
    code = "from omegaconf import OmegaConf\ndef main(run):\n    return repr(OmegaConf.to_object(run.cfg.net))"
    project.experiment("own", code)
    project.run("+exp=own", "+net=small", "net.version=1e3")
    assert result(project).endswith("Net(width=1.0, version='1e3')")
    project.write("configs/__init__.py", "import absent")
    assert "configs/__init__.py, line 1: ModuleNotFoundError" in project.refused("+exp=own")


def test_hydras_output_folder_is_the_runs(project):
    code = """
        from hydra.core.hydra_config import HydraConfig
        def main(run):
            open(HydraConfig.get().runtime.output_dir + "/note", "w").write(str(run.cfg.n))
    """
    project.experiment("own", code, "n: 0")
    project.run("-m", "+exp=own", "n=1,2")
    assert [(folder / "note").read_text() for folder in project.runs()] == ["1", "2"]
    assert "directory.root" in project.run("+exp=own", "hydra.run.dir=elsewhere").err
    assert not (project.dir / "elsewhere").exists()


def test_a_renamed_project_finds_its_runs(subject):
    command = ["+exp=subject", "+data=${hydra:runtime.cwd}/data"]
    subject.run(*command, "checkpoint.every_steps=1", env={"STOP": "SIGKILL@5"}, code=-9)
    subject.dir = subject.dir.rename(subject.dir.with_name("renamed"))
    assert "Resuming at step" in subject.run(*command).out
    assert "has finished already" in subject.run(f"resume={subject.only_run()}").out


@pytest.mark.slow
def test_a_sweep_over_experiments_takes_their_keys_and_loses_no_grid(project):
    for name in "ab":
        project.experiment(name, ECHO, "lr: 0.1\nhydra: {sweeper: {params: {seed: '1,2'}}}" if name == "b" else "lr: 1")
    refusal = project.refused("-m", "+exp=a,b", "lr=0.5")
    project.run("-m", "+exp=a,b", "lr=0.5", refusal.split()[-1])
    assert [record(folder)["params"]["lr"] for folder in project.runs()] == [0.5, 0.5]
    project.run(*shlex.split(re.findall(r"python -m runner (.*)", refusal)[1]))
    assert "2 finished (1 had" in project.run("-m", "+exp=a,b", "lr=0.5", "seed=1").out and len(project.runs()) == 5


def test_a_src_layout_a_config_name_and_a_bucket(subject):
    (subject.dir / "src/pkg").mkdir(parents=True)
    (subject.dir / "experiments/subject.py").rename(subject.dir / "src/pkg/subject.py")
    subject.write("configs/train.yaml", "defaults: [runner, exp: subject, _self_]\nentry: pkg.subject:main")
    assert "Exact:" in subject.run("verify", "--config-name=train", "--steps", "2").out
    for mode in ([], ["-m"]):
        assert "needs a filesystem" in subject.refused(*mode, "-cn", "train", "directory.root=s3://bucket/runs")


def test_capitals_in_a_mode_and_text_in_a_plain_locale(subject):
    subject.run("+exp=subject", "length=5")
    assert "has finished already" in subject.run("+exp=subject", "length=5", "checkpoint.mode=MAX").out
    subject.write("configs/exp/text.yaml", "title: Größe 大小")
    env = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    shown = subject.run("+exp=text", "--cfg", "job", env=env, command=[sys.executable, "-m", "runner"])
    assert "Größe 大小" in shown.out
