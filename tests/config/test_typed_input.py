"""Configs and commands as people type them."""

import os
import re
import sys

import pytest
import yaml
from omegaconf import OmegaConf
from project import record

from runner.cli import COMMANDS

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
        (b"a: " + b"[" * 50_000 + b"]" * 50_000, "nest"),
        (b"# " + b"x" * 2**21, "limit of 1 MiB"),
        (f"{CLEAN}a: ${{opts.lrr}}\n".encode(), "Did you mean opts.lr"),
        (f"{CLEAN}a: !!set {{x}}\n".encode(), "configs/exp/x.yaml"),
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
        ("+exp=foo lr=695e0514", "lr is a number"),
        ("+exp=foo hydra.job.chdir=true", "hydra.job.chdir=false"),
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


SHOW = "def main(run):\n    return repr(run.cfg.own)"


def shown(project, *arguments):
    """What a command's runs were given, in the order of their text."""
    before = project.runs()
    project.run("+exp=x", *arguments)
    return sorted(record(folder)["result"] for folder in project.runs() if folder not in before)


@pytest.mark.parametrize(
    ("default", "typed", "value"),
    [
        ("main", "own=695e0514", "695e0514"),
        ("v1", "++own=1.10", "1.10"),
        ("'1.9'", "own=1e5", "1e5"),
        ("null", "own=1234e56", "1234e56"),
        ("{a: [x], b: 0.5}", "own={a:[1.10,2024_01_15],b:0.10}", {"a": ["1.10", "2024_01_15"], "b": 0.1}),
        ("695e0514", "seed=0", "695e0514"),
        ("{a: auto, b: auto, c: x}", "own={a:4,b:1e-3,c:null}", {"a": 4, "b": 0.001, "c": None}),
        ("{0: 1.0, 1: 2.5}", "own.1=9.0", {0: 1.0, 1: 9.0}),
        ("{0: 1.0, 1: 2.5}", "+own.2=9.0", {0: 1.0, 1: 2.5, 2: 9.0}),
        ("{0: 1.0, 1: 2.5}", "~own.0", {1: 2.5}),
        ("{1: {true: [a, b]}}", "own.1.true.1=1.10", {1: {True: ["a", "1.10"]}}),
        ("!!binary aGk=", "seed=0", b"hi"),
        ("[{a: !!binary aGk=}]", "seed=0", [{"a": b"hi"}]),
    ],
)
def test_a_value_is_read_as_its_key_asks(project, default, typed, value):
    project.experiment("x", SHOW, f"own: {default}")
    assert shown(project, typed) == [repr(value)]


@pytest.mark.slow
def test_texts_that_look_like_one_number_are_runs_of_their_own(project):
    project.experiment("x", SHOW, "own: main\nlr: 0.1")
    infinite = shown(project, "own=inf")  # As a release read each of them.
    assert infinite + shown(project, "-m", "own=695e0514,123e4567") == ["inf", "'123e4567'", "'695e0514'"]
    assert shown(project, "own=123e4567") == shown(project, "+hydra.sweeper.params.own='695e0514'", "-m") == []
    (folder,) = project.dir.glob("runs/x/own=inf*")
    assert "own is a number" in project.refused(f"resume={folder}", "own=123e4567")
    project.experiment("y", SHOW, "own: main")
    project.run("-m", "+exp=x,y", "own=1.10")
    assert [record(folder)["result"] for folder in project.runs()].count("'1.10'") == 2


def test_a_number_as_a_key_is_swept_and_is_not_taken_for_a_stored_text(project):
    project.experiment("x", SHOW, "own: {0: 1.0, 1: 2.5, '1': 9.0}")  # What a release made of +own.1=9.0
    project.run("+exp=x")
    project.edit("configs/exp/x.yaml", ", '1': 9.0", "")
    assert shown(project, "-m", "own.1=8.0,9.0") == ["{0: 1.0, 1: 8.0}", "{0: 1.0, 1: 9.0}"]
    assert "already at 'own.1'" in project.refused("+exp=x", "+own.1=9.0")
    assert "own.1 is a number" in project.refused("+exp=x", "own.1=heavy")


def test_an_ignored_key_must_be_one_of_a_config_or_of_a_stored_run(project):
    project.experiment("x", SHOW, "own: 1\nworkers: 2\ntrainer: {bar: true}")
    for typed, meant in (("wrokers", "workers"), ("bar", "trainer.bar"), ("trainer.barr*", "trainer.bar")):
        assert f"Did you mean {meant}?" in project.refused("+exp=x", f"directory.ignore=['{typed}']")
    project.run("+exp=x", "+gone=1")
    project.write("configs/exp/other.yaml", "verbose: true")
    assert shown(project, "own=2", "directory.ignore=[gone,verbose,trainer]") == ["2"]


def test_a_long_config_is_read_and_stored_as_omegaconf_would(project):
    values = ["1e-3", "'1e-3'", "yes", "'no'", "2020-01-01", "~", "größe 😀", "'${seed}'", "&a [1, {2: x}]", "*a", "{}"]
    text = "own:\n" + "".join(f"  key{n}: {value}\n" for n, value in enumerate(values)) + "# " + "x" * 5000
    project.experiment("x", SHOW, text)
    wanted = OmegaConf.to_container(OmegaConf.create(f"seed: 0\n{text}").own, resolve=True)
    assert shown(project) == [repr(wanted)]
    assert OmegaConf.load(project.only_run() / "config.yaml").own == wanted
    project.edit("configs/exp/x.yaml", "key1:", "key0:")
    assert "line 5: found duplicate key key0" in project.refused("+exp=x")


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


@pytest.mark.slow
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
    assert all(len(re.findall(rf"  {name}  ", outputs[0].out)) == 1 for name in COMMANDS)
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
