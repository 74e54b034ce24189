"""ls, show, compare, load_run and find_runs, over folders in the stored format."""

import contextlib
import csv
import hashlib
import io
import itertools
import json
import math
import os
import pty
import re
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from rich.cells import cell_len

from runner import RunnerError, find_runs, load_run
from runner.cli import main
from runner.directory.lock import Lock
from runner.files import strict
from runner.results.tables import differing

HOSTILE = "[red]<b>|*x*\x1b[2J\n\u202e"


def store(params=None, name="foo", rows=(), folder=None, **fields):
    """Writes a run below ./runs, and returns its folder."""
    params = {"entry": f"experiments.{name}:main", "seed": 0} | (params or {})
    identity = hashlib.sha256(repr((name, params, fields.get("parent"))).encode()).hexdigest()
    created = 1_700_000_000 + len(list(Path().glob("runs/*/*")))
    record = {
        **{"format": 1, "id": identity, "name": name, "status": "finished", "params": params},
        **{"step": 4, "total": 4, "unit": "epoch", "best": None, "result": None, "parent": None},
        **{"command": [f"+exp={name}"], "project": "../../..", "error": None},
        "times": {"created": created, "updated": created, "finished": None, "seconds": 3.5},
    } | fields
    folder = Path(folder or f"runs/{name if name.isalnum() else 'odd'}/run-{record['id'][:8]}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps(strict(record)))
    (folder / "config.yaml").write_text(yaml.safe_dump(params))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(strict(row)) + "\n" for row in rows))
    return folder


def best(score, monitor="val_acc", mode="max"):
    return {"monitor": monitor, "mode": mode, "score": score, "step": 2, "file": None}


def child_of(parent, step=4):
    return {"id": load_run(parent).id, "dir": f"../{parent.name}", "step": step}


def command(*words, status=0):
    """What a command prints on its output and on its error stream."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        assert main(list(map(str, words))) == status, err.getvalue()
    return out.getvalue(), err.getvalue()


def as_json(*words):
    return json.loads(command(*words, "--json")[0], parse_constant=pytest.fail)


def on_terminal(columns, *words):
    ours, theirs = pty.openpty()
    env = os.environ | {"COLUMNS": str(columns), "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen([sys.executable, "-m", "runner", *words], stdout=theirs, env=env) as process:
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                output += chunk
    assert process.returncode == 0
    return re.sub(r"\x1b\[[0-9;]*m", "", output.decode()).splitlines()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sweep():
    scores = {(0.1, 0): 0.5, (0.1, 1): 0.7, (0.01, 0): 0.8, (0.01, 1): 0.9}
    return [
        store({"lr": lr, "width": 8, "seed": seed}, result=score, best=best(score))
        for (lr, seed), score in scores.items()
    ]


def test_load_run_gives_config_metrics_and_checkpoints():
    import pandas

    folder = store({"lr": 0.1}, rows=[{"step": 0, "loss": 2.0}, {"step": 1, "loss": math.inf}], result=math.nan)
    with open(folder / "metrics.jsonl", "a") as file:
        file.write('\0\0\n{"step": 2, "loss": 0.5}\n{"step": 3, "lo')
    (folder / "checkpoints").mkdir()
    for name in ("step-10.pt", "step-9.pt", "step-11.pt.damaged"):
        (folder / "checkpoints" / name).touch()
    (folder / "checkpoints/latest.pt").symlink_to("step-10.pt")
    (folder / "checkpoints/best.pt").symlink_to("gone.pt")

    run = load_run(folder)
    assert (run.dir, run.status, run.config["lr"]) == (folder, "finished", 0.1)
    assert math.isnan(run.result)
    assert pandas.DataFrame(run.metrics).loss.tolist() == [2.0, math.inf, 0.5]
    assert list(run.checkpoints) == ["step-9", "step-10", "latest"]


def test_a_run_is_named_by_its_folder_a_file_in_it_or_its_hash(sweep):
    folder = sweep[2]
    (folder / "checkpoints").mkdir()
    (folder / "checkpoints/best.pt").touch()
    for name in (str(folder), folder / "run.json", folder / "checkpoints/best.pt", folder.name[4:10].upper()):
        assert load_run(name).dir == folder


def test_a_wrong_name_is_answered_with_the_nearest_run(sweep):
    folder = sweep[0]
    digest = folder.name[4:]
    for wrong, hint in {
        f"{folder}x": f"Did you mean {folder}?",
        f"runs/fo/{folder.name}": "Did you mean runs/foo?",
        f"foo/{folder.name}": f"Did you mean {folder}?",
        digest[:7] + ("0" if digest[7] != "0" else "1"): f"Did you mean {digest}?",
        "runs/foo": str(folder),
        "": "empty",
    }.items():
        with pytest.raises(RunnerError, match=re.escape(hint)):
            load_run(wrong)


def test_an_ambiguous_hash_lists_its_runs():
    first, second = store(id="ab1" + "0" * 61), store(id="ab2" + "0" * 61)
    _, error = command("show", "ab", status=2)
    assert str(first) in error and str(second) in error
    assert load_run("ab2").dir == second


def test_find_runs_sees_every_layout_once_and_nothing_else():
    inner = store({"lr": 1})
    named = store(folder="runs/foo")
    elsewhere = store({"lr": 2}, folder="scratch/a")
    store(folder="runs/.sweeps/x")
    store(folder=inner / "code")
    Path("runs/linked").symlink_to(elsewhere.parent.absolute())
    Path("runs/loop").symlink_to(".")
    Path("runs/self").symlink_to("self")
    assert sorted(run.dir for run in find_runs()) == [named, inner, Path("runs/linked/a")]
    assert [run.dir for run in find_runs(inner / "run.json")] == [inner]


def test_damaged_and_foreign_folders_are_skipped_with_a_note():
    sound = store()
    (store(folder="runs/foo/torn") / "run.json").write_text('{"format": 1, "id')
    store(folder="runs/foo/newer", format=99)
    store(folder="runs/foo/odd", times=[1])
    Path("runs/other/a").mkdir(parents=True)
    Path("runs/other/a/events").touch()
    done = subprocess.run([sys.executable, "-m", "runner", "ls", "--json"], capture_output=True, text=True)
    assert [row["dir"] for row in json.loads(done.stdout)] == [str(sound)]
    notes = dict(line.removeprefix("Skipped ").split(": ", 1) for line in done.stderr.splitlines())
    assert set(notes) == {"runs/foo/torn", "runs/foo/newer", "runs/foo/odd", "runs/other"}
    assert "Upgrade" in notes["runs/foo/newer"]


def test_reading_a_live_run_changes_nothing_and_tells_it_from_a_dead_one():
    folder = store(status="running", rows=[{"step": 0, "loss": 1.0}])
    lock = Lock(folder)

    def files():
        return {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*")}

    before = files()
    assert as_json("ls")[0]["status"] == as_json("show", folder)["status"] == "running"
    assert as_json("compare") == []
    assert files() == before
    lock.release()
    assert as_json("ls")[0]["status"] == "died"


def test_reading_imports_no_heavy_library(sweep):
    script = (
        "import sys, runner, runner.cli\n"
        "for words in ['ls'], ['compare'], ['show', sys.argv[1]], ['show', *sys.argv[1:]]:\n"
        "    assert runner.cli.main(words) == 0\n"
        "runner.find_runs()[0].config\n"
        "assert not {'torch', 'hydra', 'omegaconf', 'plotly', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *sweep[:2]], check=True, stdout=subprocess.DEVNULL)


def test_differing_tells_types_and_absence_apart():
    first = {"same": [1], "nan": math.nan, "type": 1, "flag": 1, "absent": None}
    assert differing([first, {"same": [1], "nan": math.nan, "type": 1.0, "flag": True}]) == [
        "type",
        "flag",
        "absent",
    ]
    assert differing([]) == differing([first]) == []


def test_ls_shows_only_the_parameters_that_differ(sweep):
    store({"depth": 3}, name="bar", status="failed", step=1)
    header, first, *_, last = (line.split() for line in command("ls")[0].splitlines())
    assert header == ["run", "result", "best:val_acc", "status", "name", "lr", "seed", "progress", "age", "size"]
    assert first[:8] == [sweep[0].name[4:], "0.5", "0.5", "finished", "foo", "0.1", "0", "4/4"]
    assert last[1:5] == ["failed", "bar", "0", "1/4"]


def test_ls_counts_a_linked_checkpoint_once():
    folder = store()
    (folder / "step-1.pt").write_bytes(os.urandom(1_000_000))
    os.link(folder / "step-1.pt", folder / "best.pt")
    (folder / "latest.pt").symlink_to("step-1.pt")
    assert 1_000_000 <= as_json("ls")[0]["size"] < 1_100_000


@pytest.mark.parametrize(
    ("options", "results"),
    [
        ("--where lr=1e-2", [0.8, 0.9]),
        ("--where lr=0.1,0.01 --where seed!=0", [0.7, 0.9]),
        ("--where best>0.6 --sort result --reverse", [0.9, 0.8, 0.7]),
        ("--where layers=[a,b] --where amp=True", [None]),
        ("--where params.size=3", [None]),
        ("--status failed,died", [None]),
        ("--sort lr", [0.8, 0.9, 0.5, 0.7, None]),
        ("--sort best --reverse", [0.9, 0.8, 0.7, 0.5, None]),
        ("--where lr=5", []),
    ],
)
def test_ls_filters_and_sorts(sweep, options, results):
    store({"layers": ["a", "b"], "amp": True, "size": 3}, status="failed")
    assert [row["result"] for row in as_json("ls", *options.split())] == results


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("ls --sort widht", "Did you mean width?"),
        ("ls --status finshed", "Did you mean finished?"),
        ("ls --where lr", "KEY=VALUE"),
        ("ls --where lr>big", "needs a number"),
        ("ls runs/fo", "Did you mean runs/foo?"),
        ("compare --metric reslt", "Did you mean result?"),
        ("compare --reduce max", "--metric"),
    ],
)
def test_bad_options_name_the_remedy(sweep, words, hint):
    assert hint in command(*words.split(), status=2)[1]


def test_a_project_without_runs_is_no_error():
    assert command("ls") == command("compare") == ("", "No runs in runs.\n")
    assert as_json("ls") == as_json("compare") == []


@pytest.mark.parametrize("columns", [50, 100])
def test_tables_fit_the_terminal_and_lose_nothing(columns):
    for n in range(2):
        store({"note": "語" * 40 * n, "odd": HOSTILE * n} | {f"key{k}": f"v{k}_{n}" for k in range(9)})
    lines = on_terminal(columns, "ls")
    assert max(map(cell_len, lines)) <= columns
    text = "".join(lines)
    assert text.count("語") == 40 and "[red]" in text and "\x1b" not in text
    assert all(f"v{k}_1" in text for k in range(9))


def test_piped_tables_are_plain_and_whole():
    store({"note": "x" * 500, HOSTILE: 1}, result=1)
    folder = store({"note": HOSTILE}, result=2, error={"type": "E", "message": HOSTILE})
    assert len(command("ls")[0].splitlines()) == 3
    for words in (["ls"], ["compare"], ["show", folder, find_runs()[0].dir]):
        out, _ = command(*words)
        assert "x" * 500 in out and r"[red]<b>|*x*\x1b[2J\n\u202e" in out
    assert command("show", folder)[0].replace("\n", "").isprintable()


def test_compare_groups_over_seeds_best_first(sweep):
    store({"lr": 0.01, "width": 8, "seed": 2}, status="stopped", best=best(0.1))
    store({"lr": 1.0}, status="failed")
    first, second = as_json("compare")
    assert (first["lr"], first["n"], second["lr"], second["mean"]) == (0.01, 2, 0.1, pytest.approx(0.6))
    assert (first["mean"], first["std"]) == pytest.approx((0.85, statistics.stdev([0.8, 0.9])))
    assert first["runs"] == [str(folder) for folder in sweep[2:]] and first["params"]["width"] == 8
    out, _ = command("compare")
    assert "higher is better (checkpoint.mode)" in out
    assert "Left out 2 unfinished runs (1 failed, 1 stopped)" in out
    assert [row["lr"] for row in as_json("compare", "--mode", "min")] == [0.1, 0.01]


def test_compare_ranks_a_returned_accuracy_upward_though_the_monitor_is_a_loss():
    for lr, accuracy in ((1, 0.2), (2, 0.9)):
        rows = [{"step": 2, "val_loss": 3 - accuracy, "val_acc": accuracy}, {"step": 3, "val_acc": 0.1}]
        store({"lr": lr}, rows=rows, result=accuracy, best=best(3 - accuracy, "val_loss", "min"))
    assert [row["lr"] for row in as_json("compare")] == [2, 1]
    assert "higher is better (from the name val_acc" in command("compare")[0]
    assert "lower is better (checkpoint.mode)" in command("compare", "--metric", "best")[0]


def test_compare_does_not_rank_while_nothing_says_which_way_is_better():
    for lr, result in ((1, 0.5), (2, 0.9), (3, 0.2)):
        store({"lr": lr}, result=result)
    header, *rows = columns("compare")
    assert header[-1] == "better" and [(row[0], row[-1]) for row in rows] == [
        (x, "unknown") for x in ("0.5", "0.9", "0.2")
    ]
    assert "Not ranked by result" in command("compare")[0] and as_json("compare")[0]["mode"] is None
    assert [row["lr"] for row in as_json("compare", "--mode", "max")] == [2, 1, 3]


@pytest.mark.parametrize(
    ("monitor", "mode", "scores", "typed", "wanted"),
    [
        ("score", "max", (1, 2), [], "max"),
        ("val_loss", "min", (2, 1), [], None),  # The result rises as the loss falls.
        ("val_acc", "min", (0.25, 0.5), [], None),  # An earlier release's default.
        ("val_acc", "min", (0.25, 0.5), ["checkpoint.mode=min"], "min"),
    ],
)
def test_the_mode_ranks_a_result_that_goes_with_the_monitor(monitor, mode, scores, typed, wanted):
    for result, score in zip((0.25, 0.5), scores, strict=True):
        store({"lr": result}, result=result, best=best(score, monitor, mode), command=typed)
    assert as_json("compare")[0]["mode"] == wanted


def with_code(folder, **files):
    (folder / "code").mkdir()
    with open(folder / "imports.jsonl", "w") as imports:
        for module, text in files.items():
            (folder / f"code/{module}.py").write_text(text)
            digest = hashlib.sha256(text.encode()).hexdigest()
            print(json.dumps({"module": module, "file": f"{module}.py", "sha256": digest}), file=imports)


def test_runs_of_different_code_are_groups_of_their_own():
    with_code(store({"seed": 0}, result=1), net="A = 1")
    with_code(store({"seed": 1}, result=2), net="A = 1  # A comment.", plots="")
    with_code(store({"seed": 2}, result=10), net="A = 2")
    with_code(store({"seed": 0}, result=20, folder="runs/foo/again"), net="A = 2")
    first, second = as_json("compare")
    assert (first["n"], first["mean"], second["n"], second["mean"]) == (2, 1.5, 2, 15) and first["code"] != second[
        "code"
    ]
    assert "versions of net.py" in command("compare")[0] and "older repeat" not in command("compare")[0]
    assert [(row["n"], row["mean"]) for row in as_json("compare", "--over", "seed,code")] == [(4, 8.25)]


def test_compare_ranks_by_a_logged_metric():
    filler = [{"step": 2, "other": n} for n in range(10_000)]
    for lr, losses in ((1, (0.1, 0.6)), (2, (0.5, 0.4))):
        store({"lr": lr}, rows=[*({"step": n, "loss": x} for n, x in enumerate(losses)), *filler], best=best(1))

    def ranked(*options):
        return [(row["lr"], row["mean"]) for row in as_json("compare", "--metric", "loss", *options)]

    assert ranked() == [(2, 0.4), (1, 0.6)]
    assert ranked("--reduce", "min") == [(1, 0.1), (2, 0.4)]
    assert "by last loss: lower is better" in command("compare", "--metric", "loss")[0]
    assert "Did you mean loss?" in command("compare", "--metric", "los", status=2)[1]


def test_compare_looks_into_a_dict_result_and_falls_back_on_the_best_score():
    store({"lr": 1}, result={"loss": 0.3, "val_acc": 0.7}, best=best(0.7))
    store({"lr": 2}, result={"loss": 0.4, "val_acc": 0.8}, best=best(0.8))
    store(name="bar", best=best(5.0, "nll", "min"))
    store(name="baz", result="done")
    rows = [(row["metric"], row["mode"], row["mean"]) for row in as_json("compare")]
    assert rows == [("best", "min", 5.0), ("result.val_acc", "max", 0.8), ("result.val_acc", "max", 0.7)]
    assert "1 finished run with no numeric result" in command("compare")[0]
    assert [row["mean"] for row in as_json("compare", "--metric", "loss")] == [0.3, 0.4]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_group_with_a_diverged_seed_is_never_best(mode):
    store({"lr": 1}, result=math.nan)
    store({"lr": 1, "seed": 1}, result=0.5)
    store({"lr": 2}, result=0.5)
    rows = as_json("compare", "--mode", mode)
    assert [(row["n"], row["mean"], row["std"]) for row in rows] == [(1, 0.5, None), (2, "NaN", "NaN")]


def test_child_runs_are_grouped_apart_from_fresh_ones():
    for seed in (0, 1):
        parent = store({"epochs": 4, "seed": seed}, result=3)
        store({"epochs": 8, "seed": seed}, result=2)
        store({"epochs": 8, "seed": seed}, result=1, parent=child_of(parent))
    rows = [(row["epochs"], row["n"], row["from"]) for row in as_json("compare")]
    assert rows == [(8, 2, "step 4 of epochs=4"), (8, 2, None), (4, 2, None)]
    assert "step 4 of epochs=4" in command("compare")[0]


def test_a_repeated_seed_counts_once():
    store(result=1, folder="runs/foo/monday")
    store(result=2, folder="runs/foo/tuesday")
    assert [(row["n"], row["mean"]) for row in as_json("compare")] == [(1, 2)]
    assert "1 older repeat" in command("compare")[0]
    assert "runs/foo/monday" in command("ls")[0]


def test_a_parameter_never_hides_a_column():
    store({"n": 50, "mean": 7}, result=1)
    store({"n": 60, "mean": 8}, result=2)
    row = as_json("compare")[0]
    assert (row["n"], row["mean"], row["params.n"], row["params.mean"]) == (1, 1, 50, 7)


def test_csv_and_markdown_keep_text_as_text():
    store({"@text": '=SUM(1,"2")', "shift": -1}, result=-0.123456789)
    store({"@text": "a|<b>_x_", "shift": 1}, result=1)
    row = next(csv.DictReader(io.StringIO(command("compare", "--csv")[0])))
    assert (row["'@text"], row["shift"], row["mean"]) == ('\'=SUM(1,"2")', "-1", "-0.123456789")
    assert r"| foo | a\|\<b\>\_x\_ | 1 | 1 | 1 |" in command("compare", "--markdown")[0]


def test_show_gives_lineage_checkpoints_last_metrics_and_the_error():
    first = store({"epochs": 2})
    second = store({"epochs": 4}, parent=child_of(first, 2))
    error = {"type": "ValueError", "message": "boom", "traceback": "Traceback\n  line 3\nValueError: boom\n"}
    rows = [{"step": 4, "loss": 0.5, "val_acc": 0.25}, {"step": 5, "loss": 0.125}]
    started = ["resume=latest", "epochs=8"]
    folder = store({"epochs": 8}, status="failed", parent=child_of(second), error=error, rows=rows, command=started)
    (folder / "checkpoints").mkdir()
    (folder / "checkpoints/step-5.pt").write_bytes(b"x" * 2048)
    shutil.rmtree(first)
    lines = [" ".join(line.split()) for line in command("show", folder)[0].splitlines()]
    assert {
        "status failed",
        "epochs 8",
        f"{second.name[4:]} from step 4 of {second}",
        f"{first.name[4:]} from step 2 of {first} (no longer there)",
        "step-5.pt 2.0KiB",
        "loss 0.125 at epoch 5",
        "val_acc 0.25 at epoch 4",
        "line 3",
        "ValueError: boom",
        f"reproduce python -m runner resume={second} epochs=8",
    } <= set(lines)


def test_the_reproducing_command_survives_a_shell_and_erases_nothing():
    words = ["+exp=foo", "note='$(touch oops) *'", f"odd={HOSTILE}'"]
    folder = store({"seed": 77}, command=[*words, "seed=null", "overwrite=true", "resume=false"])
    line = as_json("show", folder)["command"]
    assert line.isprintable()
    echo = shlex.join([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"])
    echoed = subprocess.check_output(["bash", "-c", line.replace("python -m runner", echo, 1)])
    assert json.loads(echoed) == [*words, "seed=77"]


def test_the_reproducing_command_names_a_seed_that_the_experiments_file_left_open():
    folder = store({"seed": 77})
    (folder / "origin.json").write_text(json.dumps({"template": "name: foo\nseed: null\n"}))
    assert as_json("show", folder)["command"] == "python -m runner +exp=foo seed=77"


def test_show_of_two_runs_gives_the_difference_in_config_and_code():
    folders = (
        store({"model": {"width": 8, "depth": 2}}),
        store({"model": {"width": 9, "depth": 2}, "x": None}),
    )
    assert as_json("show", *folders)["code"] is None
    for folder, rate in zip(folders, ("0.1", "0.5"), strict=True):
        (folder / "code").mkdir()
        (folder / "code/same.py").write_text("pass\n")
        (folder / "code/net.py").write_text(f"import torch\nDROPOUT = {rate}\n")
    (folders[1] / "code/new.py").write_text("NEW = 1\n")
    difference = as_json("show", *folders)
    assert difference["config"] == {"model.width": {"a": 8, "b": 9}, "x": {"b": None}}
    assert list(difference["code"]) == ["net.py", "new.py"]
    assert {"-DROPOUT = 0.1", "+DROPOUT = 0.5", "+NEW = 1"} <= set(command("show", *folders)[0].splitlines())


def test_a_run_that_is_not_exact_is_marked_everywhere():
    exact = store({"seed": 0}, result=1.0, inexact=[])
    assert all("exact" not in command(*words)[0] for words in (["ls"], ["show", exact], ["compare"]))
    reasons = ["meter.total changes and is not tracked.", HOSTILE]
    marked = store({"seed": 1}, result=2.0, inexact=reasons)
    _, first, second, legend = command("ls", "--status", "finished")[0].splitlines()
    assert "finished " in first and "finished*" in second and legend.startswith("* Not exact")
    assert [(run["status"], run["inexact"]) for run in as_json("ls")] == [("finished", []), ("finished", reasons)]
    assert as_json("show", marked)["inexact"] == reasons
    for shown in (command("show", marked)[0], command("show", exact, marked)[0]):
        assert reasons[0] in shown and "\x1b" not in shown
    assert re.search(rf"Not exact: in 1 ranked run.*\({load_run(marked).id[:8]}\)", command("compare")[0])
    assert "Not exact" in command("compare", "--csv")[1] and as_json("compare")[0]["n"] == 2


def test_show_gives_the_last_value_of_each_key_around_a_wide_row():
    wide = {"step": 1} | {f"class{number}": number for number in range(20_000)}
    folder = store(rows=[{"step": 0, "loss": 2, "class7": -1}, wide, {"step": 2, "loss": 1}])
    metrics = as_json("show", folder)["metrics"]
    assert len(metrics) == 20_001
    assert (metrics["loss"], metrics["class7"]) == ({"value": 1, "step": 2}, {"value": 7, "step": 1})


def columns(*words):
    """The headings and the rows of a table that has no blank cell."""
    return [line.split() for line in command(*words)[0].splitlines() if not line.endswith(".")]


@pytest.mark.slow
def test_the_tables_of_a_real_sweep_show_options_as_they_were_typed(project):
    words = ["+exp=digits", "model=mlp,cnn", "optimizer=adamw,sgd", "epochs=1", "device.threads=1"]
    assert re.search(
        r"^result +model +optimizer +status +dir\n0\.\d+ +mlp +adamw ", project.run("-m", *words, fresh=True).out, re.M
    )
    header, *rows = columns("ls", project.dir / "runs")
    assert header[1:8] == ["result", "best:val_acc", "status", "name", "model", "optimizer", "progress"]
    assert sorted(row[5:7] for row in rows) == [[model, each] for model in ("cnn", "mlp") for each in ("adamw", "sgd")]
    assert columns("compare", project.dir / "runs")[0] == [
        "mean",
        "std",
        "n",
        "name",
        "model",
        "optimizer",
        "min",
        "max",
    ]


def chosen(option, *words, changes=None, **fields):
    contents = {
        "mlp": {"model._target_": "MLP", "model.hidden": 8},
        "cnn": {"model._target_": "CNN", "model.kernel": 3},
    }
    return store(contents[option] | (changes or {}), result=1, command=["+exp=foo", *words], **fields)


def test_a_released_run_shows_its_option_and_json_keeps_its_keys():
    chosen("mlp", "model=mlp")
    chosen("mlp", "seed=1", changes={"seed": 1})
    chosen("cnn", "model=cnn")
    assert [row[4:6] for row in columns("ls")] == [["model", "seed"], ["mlp", "0"], ["mlp", "1"], ["cnn", "0"]]
    assert len(as_json("ls", "--where", "model=mlp")) == 2
    assert as_json("compare")[0].items() >= {"model._target_": "MLP", "model.hidden": 8, "model": "mlp"}.items()


def test_a_key_that_the_option_does_not_explain_keeps_its_column():
    chosen("cnn", choices={"model": "cnn"})
    chosen("mlp", choices={"model": "mlp"})
    assert [row[4] for row in columns("ls")] == ["model", "cnn", "mlp"] and columns("ls")[0][5] == "progress"
    chosen("mlp", choices={"model": "mlp"}, changes={"model.hidden": 16})  # Its file was edited.
    assert columns("ls")[0][4:7] == ["model", "model.hidden", "progress"]


def test_keys_that_only_follow_from_the_experiment_get_no_column():
    store({"batch": 8, "lr": 1}, exp="foo")
    store({"batch": 16, "lr": 2}, name="bar", exp="bar", command=["+exp=bar", "lr=2"])
    assert columns("ls")[0][2:5] == ["name", "lr", "progress"]
    store({"batch": 16, "lr": 1}, exp="bar", command=["+exp=bar", "name=foo"])
    assert [row[2:4] for row in columns("ls")] == [["name", "exp"], ["foo", "foo"], ["bar", "bar"], ["foo", "bar"]]


def test_compare_averages_over_any_keys_and_those_computed_from_them():
    for lr, fold, seed in itertools.product((1, 2), (0, 1), (0, 1)):
        folder = store({"lr": lr, "fold": fold, "data.file": f"{fold}.csv", "seed": seed}, result=10 * lr + fold)
        (folder / "origin.json").write_text(json.dumps({"template": "data:\n  file: ${fold}.csv\n"}))
    assert [(row["lr"], row["n"], row["mean"]) for row in as_json("compare", "--over", "fold,seed")] == [
        (1, 4, 10.5),
        (2, 4, 20.5),
    ]
    assert columns("compare", "--over", "fold")[0][4:7] == ["lr", "seed", "min"]
    assert "Did you mean fold?" in command("compare", "--over", "flod", status=2)[1]


def test_a_seed_that_failed_of_a_nan_is_marked_and_ranks_its_group_last():
    store({"lr": 1}, result=0.5, best=best(0.5))
    store({"lr": 2}, result=0.9, best=best(0.9))
    folder = store({"lr": 2, "seed": 1}, status="failed", nonfinite={"step": 12, "name": "loss"}, stopped_by="a guard")
    assert [(row["lr"], row["n"], row["mean"]) for row in as_json("compare")] == [(1, 1, 0.5), (2, 2, "NaN")]
    assert "Left out" not in command("compare")[0]
    assert "failed!" in command("ls")[0] and "! A value became NaN" in command("ls")[0]
    assert re.search(r"stopped by +a guard\n +not finite +loss at step 12", command("show", folder)[0])


def test_ls_sorts_dict_results_by_their_score():
    for score in (10, 9, -2):
        store({"lr": score}, result={"n": -score, "val_acc": score}, best=best(score))
    assert [row["best"] for row in as_json("ls", "--sort", "result")] == [-2, 9, 10]
