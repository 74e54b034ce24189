"""Configs and commands as people type them."""

import os
import sys

import pytest
import yaml
from project import record

CLEAN = "# @package _global_\nentry: experiments.x:main\ntext: größe\nopts:\n  lr: 1e-3\n  sizes:\n    - 1\n"
ECHO = "def main(run):\n    return [run.cfg.text, run.cfg.opts]"
FORMS = {
    "no header": ("x.yaml", CLEAN.partition("\n")[2].encode()),
    "late header": ("x.yaml", f"# notes\n---\n{CLEAN}".encode()),
    "BOM": ("x.yaml", CLEAN.encode("utf-8-sig")),
    "UTF-16": ("x.yaml", CLEAN.encode("utf-16")),
    "CRLF": ("x.yaml", CLEAN.replace("\n", "\r\n").encode()),
    "tabs": ("x.yaml", CLEAN.replace("  ", "\t").encode()),
    "yml": ("x.yml", CLEAN.encode()),
}


def test_a_config_gives_the_same_run_however_it_was_saved(project):
    project.write("experiments/x.py", ECHO)
    clean = project.write("configs/exp/x.yaml", CLEAN)
    project.run("+exp=x")
    assert record(project.only_run())["result"] == ["größe", {"lr": 0.001, "sizes": [1]}]
    clean.unlink()
    for form, (name, content) in FORMS.items():
        clean.with_name(name).write_bytes(content)
        assert "finished already" in project.run("+exp=x").out, form
        clean.with_name(name).unlink()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
REFERENCES = "a0: x\n" + "".join(f"a{n + 1}: " + f"${{a{n}}}" * 9 + "\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("latin-1"), "line 3: the file is not UTF-8"),
        (CLEAN.replace("  lr", "\tlr").encode(), "both tabs and spaces"),
        (CLEAN.replace("  lr", "\xa0\xa0lr").encode(), "line 5: there is a special space"),
        (f"{CLEAN}text: again\n".encode(), "duplicate key text"),
        (f"{CLEAN}a: [1, 2\n".encode(), "configs/exp/x.yaml, line 9"),
        (b"- a\n- b\n", "holds a list"),
        (b"lr:0.1\n", "space after each colon"),
        (BOMB.encode(), "limit of 100,000 values"),
        (REFERENCES.encode(), "limit of 100,000 values"),
        (b"a: &a [*a]\n", "limit of 100,000 values"),
        (b"a: " + b"[" * 50_000 + b"]" * 50_000, "nested too deeply"),
        (b"# " + b"x" * 2**21, "limit of 1 MiB"),
        (f"{CLEAN}a: ${{opts.lrr}}\n".encode(), "Did you mean opts.lr"),
        (f"{CLEAN}a: ???\n".encode(), "a has no value"),
        (f"{CLEAN}checkpoint: {{monitr: a}}\n".encode(), "Did you mean monitor"),
        (f"{CLEAN}checkpoints: {{monitor: a}}\n".encode(), "Did you mean checkpoint"),
        (f"{CLEAN}device: cpu\n".encode(), "override /device: NAME"),
        (f"{CLEAN}checkpoint: null\n".encode(), "override /checkpoint: NAME"),
        (b"defaults:\n  - model: mlp\n", "starts with a slash: /model: mlp"),
        (b"entyr: experiments.x:main\n", "Did you mean entry"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_file_gets_its_cause(project, content, cause):
    project.write("configs/exp/x.yaml", "").write_bytes(content)
    message = project.refused("+exp=x")
    assert cause in message and len(message.splitlines()) <= 6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("+exp=fooo", "Did you mean foo"),
        ("foo", "+exp=foo"),
        ("", "+exp=NAME"),
        ("+exp=foo lrr=1", "Did you mean lr"),
        ("+exp=foo checkpoint.keep_lst=1", "Did you mean checkpoint.keep_last"),
        ("+exp=foo device=gpu", "auto, cpu, cuda, mps"),
        ("+exp=foo lr 0.1", "key=value"),
        ("+exp=foo lr=1,2", "--multirun"),
        ("+exp=foo lr=fast", "lr is a number"),
        ("-m +exp=foo lr=0.1,fast", "lr is a number"),
        ("+exp=foo epochs=2.5", "whole number"),
        ("+exp=foo batch_size=0", "batch_size must be"),
        ("+exp=foo seed=abc", "seed must be"),
        ("+exp=foo overwrite=yes", "true or false"),
        ("+exp=foo code=old", "current, saved"),
        ("+exp=foo checkpoint.mode=maximum", "max, min"),
        ("+exp=foo loader.num_workers=-1", "loader.num_workers"),
        ("+exp=foo entry=experiments/foo.py", "module:function"),
        ("+exp=foo entry=experiments.fooo:main", "Did you mean experiments.foo"),
        ("+exp=foo entry=experiments.foo:mian", "Did you mean main"),
        ("+exp=foo entry=experiments.foo:accuracy", "one argument"),
        ("+exp=foo directory.root=/proc/nowhere", "directory.root=PATH"),
        ("+exp=digits checkpoint.monitor=val_accuracy", "Did you mean val_acc"),
        ("+exp=digits +acumulate=2", "Did you mean accumulate"),
        ("+exp=digits model._target_=nowhere.Net", "does not exist"),
        ("resume=runs/absent", "does not exist"),
    ],
)
def test_a_bad_command_gets_its_cause_before_anything_is_written(project, arguments, cause):
    message = project.refused(*arguments.split())
    assert cause in message and len(message.splitlines()) <= 6


def test_an_entry_with_a_syntax_error_names_the_line(project):
    project.experiment("x", "def main(run):\n    return (1 +\n")
    assert "experiments/x.py, line 2: SyntaxError" in project.refused("+exp=x")


def test_a_misspelt_monitor_is_reported_at_the_first_row_and_fails_the_run(project):
    result = project.run("+exp=foo", "epochs=2", "checkpoint.monitor=val_ac", code=2)
    assert result.err.count("Did you mean val_acc? Available: loss, val_acc") == 2 and "Traceback" not in result.err
    assert record(project.only_run())["status"] == "failed"


def test_a_root_that_is_read_only_is_refused(project):
    (project.dir / "runs").mkdir(mode=0o555)
    drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    assert "Permission denied" in project.refused("+exp=foo", command=[*drop, sys.executable, "-m", "runner"])


def test_hydras_own_flags_work_and_torch_is_imported_only_to_train(project):
    project.experiment("x", "def main(run):\n    return 1", "lr: 1")
    project.run("+exp=x")
    command = [sys.executable, "-X", "importtime", "-m", "runner"]
    outputs = [
        project.run(*arguments.split(), command=command, code=code)
        for arguments, code in [
            ("--help", 0),
            ("+exp=x --cfg job lr=2", 0),
            ("+exp=x", 0),
            ("-m +exp=x lr=1,1", 0),
            ("+exp=x checkpoint.mode=up", 2),
        ]
    ]
    assert "exp: " in outputs[0].out and "best_and_latest, latest, none" in outputs[0].out
    assert yaml.safe_load(outputs[1].out)["lr"] == 2
    assert all(" hydra" in each.err and " torch" not in each.err for each in outputs)


def test_a_project_may_have_its_own_primary_config(project):
    project.experiment("x", "def main(run):\n    return run.cfg.shared")
    project.write("configs/config.yaml", "shared: 5")
    assert "defaults: [runner, _self_]" in project.refused("+exp=x")
    project.write("configs/config.yaml", "defaults: [runner, _self_]\nshared: 5\ndirectory: {root: out}")
    project.run("+exp=x")
    assert record(project.only_run("out"))["result"] == 5


def test_init_writes_a_working_starter_and_overwrites_nothing(project):
    project.run("init", "--name", "mine")
    project.edit("configs/exp/mine.yaml", "epochs: 20", "epochs: 2")
    assert project.run("init", "--name", "mine").out.count("kept") == 2
    project.run("+exp=mine")
    assert record(project.only_run())["position"] == [{"unit": "epoch", "count": 2, "total": 2}]
