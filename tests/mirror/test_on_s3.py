"""A real S3 server: `make test-s3`."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import time
import uuid

import psutil
import pytest
import torch
from links import Link
from project import ON_ONE_THREAD, Project, assert_same, assert_same_run, record, tracked, wait_for

pytestmark = pytest.mark.s3

KILLS = int(os.environ.get("KILLS", 5))
SAVES = "checkpoint.every_steps=1"


@pytest.fixture(autouse=True)
def only_loopback():
    if "S3_SERVER_PID" not in os.environ or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("These tests need their own server and network namespace: make test-s3", pytrace=False)


@pytest.fixture
def url():
    return f"s3://runs/{uuid.uuid4().hex}"


@pytest.fixture
def command(url):
    return *ON_ONE_THREAD, f"directory.mirror={url}"


@pytest.fixture
def link():
    with contextlib.closing(Link()) as made:
        yield made


def wipe(project):
    shutil.rmtree(project.dir / "runs", ignore_errors=True)


def listed(project, url):
    return json.loads(project.run("ls", url, "--json").out)


def objects(url):
    from obstore.store import from_url

    return {each["path"]: each["size"] for each in from_url(url).list().collect()}


def kill(process):
    with contextlib.suppress(psutil.Error):
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for each in family:
            each.kill()
    return process.wait()


@pytest.mark.parametrize("has_outages", [False, True])
def test_runs_that_lose_their_disk_at_any_moment_end_with_the_same_bits(
    subject, url, link, reference, has_outages, request
):
    """A kill comes after a random number of bytes, and the link is slow, so most come in the middle of an upload."""
    chance, kills, resumes = random.Random(request.node.name), 0, 0
    link.bytes_per_second, settings = 5e6, ("form=nested", "length=20", "width=512")
    while kills < KILLS:
        command = *ON_ONE_THREAD, *settings, SAVES, f"directory.mirror={url}/{kills}"
        while True:
            wipe(subject)
            goal = link.sent + chance.uniform(0, 2e4 if chance.random() < 0.2 else 1e6)
            process = subject.start(*command, env=link.env | {"PAUSE": 0.02 * (kills < KILLS)})
            if kills < KILLS:
                wait_for(lambda process=process, goal=goal: link.sent > goal or process.code is not None)
                link.is_down = has_outages
                time.sleep(chance.uniform(0, 0.7 if has_outages else 0.05))
                link.is_down &= chance.random() < 0.5
                time.sleep(chance.uniform(0, 0.7) * has_outages)
                kill(process)
                link.is_down = False
            result = process.wait()
            resumes += "Resuming at" in result.text or "has finished already" in result.text
            if result.code == 2 and has_outages and "cannot be used" in result.err:  # It was down at the start.
                continue
            if result.code != -signal.SIGKILL:
                break
            kills += 1
        assert result.code == 0, result.text
        wipe(subject)
        subject.run(f"resume='{listed(subject, command[-1].partition('=')[2])[0]['dir']}'")
        assert_same_run(subject.only_run(), reference("device.threads=1", *settings))
        assert not record(subject.only_run()).get("inexact")
    assert resumes


def test_training_goes_on_while_the_server_is_stopped_and_the_result_waits_for_it(subject, url, command, reference):
    server = psutil.Process(int(os.environ["S3_SERVER_PID"]))
    process = subject.start(*command, SAVES, env={"HOLD": 3})
    wait_for((subject.dir / "held").exists)
    server.suspend()
    try:
        (subject.dir / "go").touch()
        wait_for(lambda: "Waiting for the upload" in process.text)
        assert record(subject.only_run())["status"] == "finished" and "Mirrored" not in process.text
    finally:
        server.resume()
    assert process.wait().code == 0 and "Mirrored" in process.text
    wipe(subject)
    subject.run("eval", listed(subject, url)[0]["dir"])
    assert_same_run(subject.only_run(), reference("device.threads=1"))


def test_a_stop_says_that_its_upload_has_not_arrived_and_a_repeat_sends_it(subject, url, command, link):
    process = subject.start(*command, "checkpoint.grace_seconds=1", env=link.env | {"HOLD": "end"})
    wait_for((subject.dir / "held").exists)
    link.is_down = True
    (subject.dir / "go").touch()
    wait_for(lambda: "result:" in process.text)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait().code == 143 and "has not arrived" in process.text
    assert record(subject.only_run())["status"] == "finished"
    assert [run["status"] for run in listed(subject, url)] in ([], ["died"])
    assert "Mirrored" in subject.run(*command).text
    assert [run["status"] for run in listed(subject, url)] == ["finished"]


def test_a_wrong_store_is_refused_at_the_start(subject, url, command, link):
    assert "SignatureDoesNotMatch" in subject.refused(*command, env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    assert "NoSuchBucket" in subject.refused(*ON_ONE_THREAD, "directory.mirror=s3://no-such-bucket/runs")
    link.ignores_conditions = True
    assert "ignores conditional puts" in subject.refused(*command, env=link.env)
    assert list(objects(url)) == [".runner-index/probe"]


def test_only_what_is_new_is_sent_and_the_mirror_is_pruned(project, url, link):
    code = """
        import os, time, torch
        def main(run):
            (run.dir / "once.bin").write_bytes(os.urandom(2**21))
            weights = torch.nn.Linear(50, 50)
            for step in run.steps(5):
                weights.weight.data += 1
                with open(run.dir / "growing.bin", "ab") as file:
                    file.write(bytes([step]) * 2**20)
                time.sleep(0.5)
    """
    project.experiment("sizes", code)
    command = "+exp=sizes", SAVES, f"directory.mirror={url}"
    project.run(*command, env=link.env)
    assert 7 * 2**20 < link.sent < 7.6 * 2**20
    kept = sorted(path.name for path in project.only_run().glob("checkpoints/step-*"))
    assert sorted(key.rpartition("/")[2].partition("-")[2] for key in objects(url) if key.endswith(".pt")) == kept
    before = {path: content for path, content in project.files().items() if ".runner." not in path.name}
    assert not any(b"made-up" in content for content in project.files().values() if content)
    wipe(project)
    project.run(f"resume={listed(project, url)[0]['dir']}")
    assert {path: content for path, content in project.files().items() if ".runner." not in path.name} == before


def test_commands_take_a_url_and_fetch_only_what_they_need(subject, url, command, link, tmp_path):
    subject.run("-m", *command, "seed=0,1")
    local = [subject.run(*words).out for words in (["compare", "--csv"], ["eval", subject.runs()[0], "--json"])]
    weights = tracked(subject.runs()[0] / "checkpoints/best.pt")["model"]
    wipe(subject)
    first = next(run for run in listed(subject, url) if run["params"]["seed"] == 0)
    assert subject.run("compare", url, "--csv", env=link.env).out == local[0]
    assert "best.pt" in subject.run("show", first["id"][:6], "--root", url, env=link.env).out
    subject.run("report", f"{url}/subject", env=link.env)
    assert not (subject.dir / "runs").exists()
    assert "2 finished (2 had finished before)" in subject.run("-m", *command, "seed=0,1", env=link.env).out
    wipe(subject)
    subject.run("rerun", first["dir"], env=link.env)
    assert not link.fetched(".pt") and record(subject.only_run("reruns"))["result"] == first["result"]

    subject.run("export", first["dir"], "-o", "weights.pt", env=link.env)
    assert_same(dict(torch.load(subject.dir / "weights.pt")), dict(weights))
    results = []
    for source, more in ((first["dir"], ()), ("subject/*seed=0-*", command[-1:])):
        wipe(subject)
        results.append(subject.run(*ON_ONE_THREAD, f"init_from='{source}'", "name=tuned", *more, env=link.env).out)
    assert len({out.partition("result: ")[2].split()[0] for out in results}) == 1
    assert link.fetched("best-") and not link.fetched("step-")
    assert (
        subject.run("eval", first["dir"], "--json").out.partition('"checkpoint"')[2]
        == local[1].partition('"checkpoint"')[2]
    )


def test_a_child_and_a_search_go_on_from_an_empty_disk(subject, url, command, tmp_path):
    unstopped = Project(tmp_path / "unstopped").with_subject()
    search = "search", *ON_ONE_THREAD, "name=search", "length=15", "lr=0.01,0.1"
    whole = unstopped.run(*search).out
    subject.run(*search, command[-1], env={"STOP": "SIGKILL@8"}, code=1)
    wipe(subject)
    assert subject.run(*search, command[-1]).out.partition("\nrun  ")[2] == whole.partition("\nrun  ")[2]

    parent = next(folder for folder in unstopped.runs() if record(folder)["status"] == "finished")
    child = f"resume='{parent.relative_to(unstopped.dir)}'", "length=25"
    unstopped.run(*child)
    subject.run(*child, env={"STOP": "SIGTERM@19"}, code=143)
    wipe(subject)
    assert "Resuming at step 20" in subject.run(*child, command[-1]).text
    assert_same_run(*(next(each for each in p.runs() if record(each)["parent"]) for p in (subject, unstopped)))
