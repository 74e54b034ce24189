"""Values from the environment, and secrets."""

import json
import shlex

import pytest
from project import record
from releases import assert_ended_as, repeat, unpack

import runner

LEAKY = """
    import logging, os, types, torch
    def main(run):
        client = types.SimpleNamespace(token=run.cfg.token, calls=0)
        run.track(client=client)
        run.save("login.json", {"token": run.cfg.token})
        assert run.load("login.json") == {"token": run.cfg.token}
        for step in run.steps(3):
            assert client.token == os.environ["API_TOKEN"] and run.cfg.url == "x://" + os.environ["DB"] + "@host"
            client.calls += 1
            print(run.cfg.token), logging.info("%s", run.cfg.url), run.log(used=run.cfg.token)
            if os.environ.get("FAIL") == str(step):
                raise ValueError(run.cfg.url)
        return {"token": run.cfg.token, "pad": run.cfg.pad}
"""
ECHO = """
    import os
    def main(run):
        run.state(unused=0)
        print(run.cfg.value)
        for step in run.steps(3):
            run.log(loss=len(str(run.cfg.value)))
            if os.environ.get("STOP") == str(step):
                run.stop()
            if os.environ.get("FAIL"):
                raise ValueError(run.cfg.value)
        return len(str(run.cfg.value))
"""


def holding(project, text):
    return [path for path, content in project.files().items() if text.encode() in (content or b"") + bytes(path)]


def remedy(message, line):
    """The overrides that end a line of a refusal."""
    (found,) = (each for each in message.splitlines() if line in each)
    return shlex.split(found[found.index(" '") :])


@pytest.mark.parametrize(("mode", "stem"), [([], "hunter2-"), (["-m"], "zq~")])
def test_secrets_of_any_length_reach_cfg_and_nothing_else(project, mode, stem):
    config = "token: ${secret:API_TOKEN}\nurl: x://${secret:DB}@host\ncopy: ${token}\npad: ${oc.env:PAD_TOKEN}"
    project.experiment("leaky", LEAKY, config + "\ncheckpoint: {every_steps: 1}")
    command = [*mode, "+exp=leaky", "+typed=${secret:DB}", *(["logger=[console,tensorboard]"] if not mode else [])]
    first = {"API_TOKEN": f"{stem}a1", "DB": f"{stem}b1", "PAD_TOKEN": "<pad>"}
    shown = project.run(*command, env=first | {"FAIL": 2}, code=1).text
    rotated = first | {"API_TOKEN": f"{stem}a2", "DB": f"{stem}b2"}
    shown += project.run(f"resume={project.only_run()}", env=rotated).text
    assert "Resuming at step 2" in shown
    assert record(project.only_run())["result"] == {"token": "<secret:API_TOKEN>", "pad": "<pad>"}
    shown += project.run(*command, env=rotated).text + project.run("show", project.only_run()).text
    assert stem not in shown and holding(project, stem) == []
    assert "DB is not set" in project.run("+exp=leaky", "seed=1", env={"API_TOKEN": "a", "PAD_TOKEN": "b"}, code=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("written", "name", "text"),
    [
        ("${oc.env:DATABASE_URL}", "DATABASE_URL", "postgres://me:hunter2@db/runs"),
        ("https://hooks/${oc.env:HOOK}/post", "HOOK", "hunter2"),
        ("${oc.decode:${oc.env:LOGIN}}", "LOGIN", "[me,hunter2]"),
        ("${oc.env:DB_PASSWORD}", "DB_PASSWORD", "7391648205"),
    ],
)
def test_text_from_the_environment_is_in_no_file_and_yet_in_the_identity(project, written, name, text):
    project.experiment("echo", ECHO, f"value: {written}\nagain: ${{value}}")
    command, env = ["+exp=echo", "logger=[console,tensorboard]"], {name: text}
    project.run(*command, env=env | {"FAIL": 1}, code=1)
    project.run(*command, env=env | {"STOP": 1}, code=75)
    folder = project.only_run()
    assert "another value of " + name in project.refused(f"resume={folder}", env={name: text.replace("2", "3")})
    assert "Resuming at step 2" in project.run(f"resume={folder}", env=env).out
    assert "finished already" in project.run(*command, env=env).out
    project.run("report")
    assert holding(project, "hunter2" if "hunter2" in text else text) == []
    assert name in json.dumps(runner.load_run(folder).config["again"])


def test_numbers_booleans_and_paths_that_exist_are_stored_as_they_are(project):
    config = "value: ${oc.env:DATA}/train\nmore:\n- ${oc.env:RATE}\n- ${oc.env:FAST}\n- ${oc.decode:${oc.env:SIZES}}"
    project.experiment("echo", ECHO, config)
    env = {"DATA": "cache", "RATE": "1e-3", "FAST": "True", "SIZES": "[1,2]"}
    project.run("+exp=echo", env=env)
    (project.dir / "cache").mkdir()  # As the run itself may have done.
    assert "finished already" in project.run("+exp=echo", env=env).out
    project.run("+exp=echo", "seed=1", env=env | {"STOP": 1}, code=75)
    folder = project.runs()[1]
    assert [record(folder)["params"][key] for key in ("value", "more")] == ["cache/train", ["1e-3", "True", [1, 2]]]
    assert "Resuming at step 2" in project.run(f"resume={folder}").out
    (group,) = json.loads(project.run("compare", "--json").out)
    assert len(group["runs"]) == 2


def test_another_value_is_another_run(project):
    project.experiment("echo", ECHO, "value: ${oc.env:MODEL}")
    results = [project.run("+exp=echo", env={"MODEL": each}).out.splitlines()[-1] for each in ("vit", "resnet", "vit")]
    assert results == ["result: 3", "result: 6", "result: 3"]
    assert len(json.loads(project.run("compare", "--json").out)) == 2
    folder, env = project.runs()[0], {"MODEL": "convnext"}
    typed = remedy(project.refused("eval", folder, env=env), "today's value")
    assert "result: 8" in project.run("eval", folder, *typed, env=env).out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "name", "text"),
    [
        ("value: ${oc.env:MODEL_KEY}", "MODEL_KEY", "{}"),
        ("value: ${oc.env:URL}", "URL", "x://me:{}@db"),
        ("password: ${oc.env:PW,none}\nvalue: ${oc.env:HOST}:${password}", "PW", "{}"),
    ],
)
def test_a_changed_value_that_may_be_a_secret_is_asked_about(project, config, name, text):
    project.experiment("echo", ECHO, config)
    old, new = ({name: text.format(each), "HOST": "db"} for each in ("vit", "resnet"))
    first = project.run("+exp=echo", env=old).out.splitlines()[-1]
    project.run("+exp=echo", "seed=1", env=old | {"STOP": 1}, code=75)
    question = project.refused("+exp=echo", "seed=1", env=new)
    assert f"only in the value of {name}" in question and "resume=false" in question
    assert "Resuming at step 2" in project.run("+exp=echo", "seed=1", *remedy(question, "A secret,"), env=new).out
    assert len(json.loads(project.run("compare", "--json").out)) == 1
    assert "only in the value" in project.refused("+exp=echo", env=new)
    second = project.run("+exp=echo", "resume=false", env=new).out.splitlines()[-1]
    assert first != second and len(project.runs()) == 3
    assert [project.run("+exp=echo", env=env).out.splitlines()[-1] for env in (old, new)] == [first, second]


def test_a_secret_does_not_stand_for_whatever_else_a_key_has_held(project):
    project.experiment("echo", ECHO, "value: sqlite")
    env = {"PROD": "production", "TEST": "testing"}
    commands = ([], ["value=${secret:PROD}"], ["value=${secret:TEST}"])
    results = [project.run("+exp=echo", *each, env=env).out.splitlines()[-1] for each in commands]
    assert results == ["result: 6", "result: 10", "result: 7"]


@pytest.mark.parametrize(
    "swept",
    [
        "value='postgres://me:hunter1@a','postgres://me:hunter22@a'",
        "+api.token=hunter1,hunter22",
        "+db_pass=hunter1,hunter22",
        "value='https://a/b?token=hunter1','host=a password=hunter22'",
    ],
)
def test_a_typed_secret_reaches_no_name_table_report_or_logger(project, swept):
    project.experiment("echo", ECHO.replace("print(run.cfg.value)", ""), "value: x")
    shown = project.run("-m", "+exp=echo", swept, "logger=[console,tensorboard]").text
    first, second = project.runs()
    for command in (["ls"], ["ls", "--json"], ["show", first], ["show", first, second], ["report"]):
        shown += project.run(*command).text
    groups = project.run("compare", "--json").out
    assert len(json.loads(groups)) == 2 and "hunter" not in shown + groups
    assert {path.name for path in holding(project, "hunter")} <= {
        "run.json",
        "origin.json",
        "config.yaml",
        "multirun.yaml",
    }
    assert not any("hunter" in str(folder) for folder in (first, second))
    assert "hunter" in json.dumps(runner.load_run(first).params)


def test_a_run_of_format_2_takes_the_value_that_it_goes_on_with(project):
    expected = unpack(project, "format-2-secret")
    assert "took API_TOKEN for a secret" in repeat(project, expected).err
    assert_ended_as(project.only_run(), expected)
    assert repeat(project, expected).err == "" and "typed-by-hand " not in project.run("ls").out
    for name, text in (("API_TOKEN", "another"), ("DATABASE_URL", "postgres://me:another@db/runs")):
        env = expected["env"] | {name: text}
        typed = remedy(project.refused(*expected["command"], env=env), "A secret,")
        assert "finished already" in project.run(*expected["command"], *typed, env=env).out
