"""Hugging Face's streams, WebDataset and hand-written streams in real runs, on one rank and on two."""

import json
from pathlib import Path

import pytest
import streams
from project import Project, record, run_ranks, start_ranks

from runner import Run
from runner.loader import seeded_loader

pytestmark = pytest.mark.slow
EVERY_ROW = list(range(streams.ROWS))
# `make` gives the streams. Each step takes a batch of each, and each rank writes down all that it has had.
EXPERIMENT = """
import json, os, signal, threading, torch
import streams

def make(run, folder):
    {make}

def main(run):
    loaders = {{name: run.loader(name, stream, 2, **kw) for name, (stream, kw) in make(run, run.cfg.shards).items()}}
    seen = {{name: [] for name in loaders}}
    run.track(seen=seen)
    for step in run.steps(run.cfg.passes * streams.ROWS // 2 // run.world_size):
        if os.environ.get("KILL") == str(step):
            for thread in threading.enumerate():
                thread.join() if thread.name == "runner-checkpoint" else None
            os.kill(os.getpid(), signal.SIGKILL)
        for name, loader in loaders.items():
            batch = {{key: value.tolist() for key, value in loader.next().items() if torch.is_tensor(value)}}
            seen[name].append(batch | {{"last": loader.pass_ended}})
        if os.environ.get("STOP") == str(step + 1):
            os.kill(os.getpid(), signal.SIGTERM)
    with open(f"seen-{{run.rank}}.json", "w") as file:
        json.dump(seen, file)
"""
LANES = "return {name: (stream, kw | {'lanes': 4}) for name, (stream, kw) in streams.every_kind(folder).items()}"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return streams.write_shards(tmp_path_factory.mktemp("shards"))


def prepare(project, shards, make, passes=2):
    project.write("streams.py", Path(streams.__file__).read_text())
    config = f"shards: {shards}\npasses: {passes}\ncheckpoint: {{every_steps: 1}}\nloader: {{num_workers: 0}}"
    project.experiment("x", EXPERIMENT.format(make=make), config)


def seen(project, ranks=1):
    """For each stream, its batches over all ranks."""
    parts = [json.loads((project.dir / f"seen-{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [each for step in zip(*(p[name] for p in parts), strict=True) for each in step] for name in parts[0]}


def passes(batches):
    ids = [each for batch in batches for each in batch["id"]]
    return [ids[start : start + streams.ROWS] for start in range(0, len(ids), streams.ROWS)]


def content(batches):
    return [batch | {"last": None} for batch in batches]


def warnings_in(*results):
    lines = [line for each in results for line in each.text.splitlines() if "Warning" in line]
    return [line for line in lines if "SIGTERM" not in line and "waiting for data" not in line]


@pytest.fixture(scope="module")
def unstopped(tmp_path_factory, shards):
    project = Project(tmp_path_factory.mktemp("unstopped"))
    prepare(project, shards, LANES)
    assert not warnings_in(project.run("+exp=x"))
    return seen(project)


def test_lanes_give_every_row_once_a_pass_in_a_new_order(unstopped):
    for name, batches in unstopped.items():
        first, second = passes(batches)
        assert sorted(first) == sorted(second) == EVERY_ROW and first != second, name
        assert [index for index, batch in enumerate(batches) if batch["last"]] == [39, 79], name
    blocks = sorted(block for batch in unstopped["packed"][:40] for block in batch["block"])
    assert [token for block in blocks for token in block] == list(range(4 * streams.ROWS))


def test_kills_inside_a_pass_at_its_end_and_in_a_later_one_change_no_batch(project, shards, unstopped):
    prepare(project, shards, LANES)
    results = [
        project.run("+exp=x", f"loader.num_workers={workers}", env={"KILL": step}, code=-9)
        for step, workers in ((21, 2), (40, 0), (63, 1))
    ]
    results.append(project.run("+exp=x", "loader.num_workers=3"))
    assert all(f"Resuming at step {step}" in each.out for step, each in zip((21, 40, 63), results[1:], strict=True))
    assert seen(project) == unstopped and not warnings_in(*results)


def test_two_ranks_that_are_stopped_read_the_batches_of_one(project, shards, unstopped):
    prepare(project, shards, LANES)
    for step, workers in ((17, 1), (20, 0), (31, 2)):
        results = run_ranks(project, 2, "+exp=x", f"loader.num_workers={workers}", env={"STOP": step}, codes=143)
        assert not warnings_in(*results)
    assert not warnings_in(*run_ranks(project, 2, "+exp=x"))
    for name, batches in seen(project, 2).items():
        assert content(batches) == content(unstopped[name]), name


def test_a_stream_that_splits_itself_among_ranks_is_not_split_again(project, shards):
    make = """
    import webdataset
    from datasets.distributed import split_dataset_by_node
    rows, paths = streams.hugging_face(folder, "jsonl").select_columns("id"), streams.files(folder, "jsonl")
    halves = [paths[:2] + paths[4:6], paths[2:4] + paths[6:]]
    tars = [path.replace(".jsonl", ".tar") for pair in zip(*halves) for path in pair]
    web = webdataset.WebDataset(tars, shardshuffle=False, nodesplitter=webdataset.split_by_node)
    by_row = split_dataset_by_node(rows.shuffle(seed=0, buffer_size=8), run.rank, 2, strategy="examples")
    return {
        "by row": (by_row, {}),
        "with lanes": (split_dataset_by_node(rows, run.rank, 2), {"lanes": 2}),
        "web": (web.decode().map(lambda sample: {"id": sample["cls"]}), {}),
        "own": (streams.Lines(halves[run.rank]), {}),
        "unsplit": (rows, {}),
    }"""
    prepare(project, shards, make)
    stopped = run_ranks(project, 2, "+exp=x", env={"STOP": 9}, codes=143)
    assert not warnings_in(*stopped, *run_ranks(project, 2, "+exp=x"))
    for name, batches in seen(project, 2).items():
        assert list(map(sorted, passes(batches))) == [EVERY_ROW] * 2, name


@pytest.mark.parametrize(
    ("stream", "options", "message"),
    [
        ("streams.web(folder, nodesplitter=None).shuffle(80)", {}, "in different orders"),
        ("streams.Lines(paths[run.rank :: 2])", {"lanes": 2}, "take out its own split by rank"),
        ("Swapped()", {}, "The ranks read other rows"),
    ],
)
def test_ranks_that_would_repeat_or_lose_rows_are_refused(project, shards, stream, options, message):
    make = f"""
    class Swapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({{"id": id ^ run.rank if 20 <= id < 24 else id}} for id in range(80))
    paths = streams.files(folder, "jsonl")
    return {{"train": ({stream}, {options})}}"""
    prepare(project, shards, make)
    results = [process.wait() for process in start_ranks(project, 2, "+exp=x")]
    assert all(each.code for each in results) and message in "".join(each.text for each in results)


@pytest.mark.parametrize(("ranks", "lanes", "rows"), [(2, 4, 78), (3, 2, 78)])
def test_a_remainder_hangs_no_rank_and_is_named(project, shards, ranks, lanes, rows):
    code = f"""
        import json, torch
        class Uneven(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter([range(61), range(61, 79), [], []][torch.utils.data.get_worker_info().id])
        def main(run):
            train, seen = run.loader("train", Uneven(), None, lanes={lanes}, num_workers=0), []
            run.track(seen=seen)
            for _, row in run.enumerate(train):
                torch.distributed.all_reduce(torch.zeros(1))
                seen.append(row)
            open(f"seen-{{run.rank}}.json", "w").write(json.dumps({{"train": seen}}))
    """
    project.experiment("x", code)
    assert "leaves out the last 1 batch" in run_ranks(project, ranks, "+exp=x")[0].text
    assert sorted(seen(project, ranks)["train"]) == [*range(60), *range(61, rows + 1)]


def ids(loader, batches):
    return [loader.next()["id"].tolist() for _ in range(batches)]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_with_no_lanes_is_whole_after_a_resume_anywhere(shards, shuffled, caplog):
    def make():
        rows = streams.hugging_face(shards, "jsonl").select_columns("id")
        return seeded_loader(rows.shuffle(seed=0, buffer_size=8) if shuffled else rows, 16)

    straight = make()
    states, batches = zip(*((straight.state_dict(), *ids(straight, 1)) for _ in range(15)), strict=True)
    orders = passes([{"id": batch} for batch in batches])
    assert list(map(sorted, orders)) == [EVERY_ROW] * 3 and len(set(map(str, orders))) == (3 if shuffled else 1)
    for step in range(11):
        resumed = make()
        resumed.load_state_dict(states[step])
        assert ids(resumed, 15 - step) == list(batches[step:]), step
    assert not [entry for entry in caplog.records if entry.name == "runner"]


def test_a_webdataset_with_no_splitter_gives_each_row_once(shards, caplog):
    loader = seeded_loader(streams.web(shards, workersplitter=None).shuffle(9), 4, lanes=4, num_workers=2)
    assert sorted(each for batch in loader for each in batch["id"].tolist()) == EVERY_ROW
    assert "does not split itself" in caplog.text


def test_a_loader_that_one_rank_reads_alone_gives_it_its_turn_of_the_rows(project):
    code = """
        import torch
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(8))
        def main(run):
            s = run.state(seen=[])
            for _ in run.epochs(3):
                valid = run.loader("valid", Rows(), 4)
                if run.rank == 0:
                    s.seen += [batch.tolist() for batch in valid]
            return s.seen
    """
    project.experiment("x", code)
    run_ranks(project, 2, "+exp=x")
    assert record(project.only_run())["result"] == [[0, 2, 4, 6]] * 3


def test_an_epoch_that_the_experiment_sets_stands(shards):
    rows = streams.hugging_face(shards, "jsonl").select_columns("id").shuffle(seed=0, buffer_size=8)
    loader = seeded_loader(rows, streams.ROWS)
    loader.next()
    for epoch in (0, 5, 1):
        rows.set_epoch(epoch)
        expected = [row["id"] for row in rows]
        assert ids(loader, 1) == [expected]


def test_a_hugging_face_stream_seeks_in_each_lane(shards):
    def make():
        return seeded_loader(rows, 1, shuffle=True, buffer=2, lanes=2, num_workers=0)

    read = []
    rows = streams.hugging_face(shards, "jsonl").select_columns("id").map(lambda row: read.append(row["id"]) or row)
    straight, resumed = make(), make()
    ids(straight, 60)
    resumed.load_state_dict(straight.state_dict())
    expected = ids(straight, 2)
    read.clear()
    assert ids(resumed, 2) == expected and len(read) < 16


@pytest.mark.parametrize(
    ("loop", "covered"),
    [
        ("for _ in run.steps(100):\n        batch = train.next()", "steps 0 to 16 of 100"),
        ("for _ in run.epochs(2):\n      for _, batch in run.enumerate(train):", "0 to 13 of 14 in some"),
    ],
)
def test_verify_crosses_the_end_of_a_streams_pass(project, loop, covered):
    code = f"""
import torch
class Rows(torch.utils.data.IterableDataset):
    def __len__(self):
        return 14
    def __iter__(self):
        return iter(range(torch.utils.data.get_worker_info().id, 14, 2))
def main(run):
    train, s = run.loader("train", Rows(), shuffle=True, lanes=2, buffer=3), run.state(total=0)
    {loop}
        s.total = 2 * s.total + batch.item()
"""
    project.experiment("x", code)
    assert covered in project.run("verify", "+exp=x").out


@pytest.mark.parametrize("lanes", [{}, {"lanes": 2}])
def test_rows_held_out_with_take_and_skip_are_apart_or_the_run_says_so(shards, tmp_path, caplog, lanes):
    rows = streams.hugging_face(shards, "jsonl").select_columns("id")
    with Run(tmp_path) as run:
        loaders = run.loader("train", rows.skip(6), 2, lanes=2), run.loader("valid", rows.take(6), 2, **lanes)
        train, valid = ({int(each) for batch in loader for each in batch["id"]} for loader in loaders)
    assert bool(train & valid) == ("may share rows" in caplog.text) == (not lanes)
