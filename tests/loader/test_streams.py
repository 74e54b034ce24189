"""Hugging Face's streams, WebDataset and hand-written streams in real runs, on one rank and on two."""

import json
from pathlib import Path

import datasets
import pytest
import streams
import webdataset
from project import Project, run_ranks, start_ranks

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
    made = make(run, run.cfg.shards)
    loaders = {{name: run.loader(name, stream, **{{"batch_size": 2}} | kw) for name, (stream, kw) in made.items()}}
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


def test_kills_inside_a_pass_and_at_its_end_change_no_batch(project, shards, unstopped):
    prepare(project, shards, LANES)
    results = [
        project.run("+exp=x", f"loader.num_workers={workers}", env={"KILL": step}, code=-9)
        for step, workers in ((21, 2), (40, 0))
    ]
    results.append(project.run("+exp=x", "loader.num_workers=3"))
    assert all(f"Resuming at step {step}" in each.out for step, each in zip((21, 40), results[1:], strict=True))
    assert seen(project) == unstopped and not warnings_in(*results)


def test_two_ranks_that_are_stopped_read_the_batches_of_one(project, shards, unstopped):
    prepare(project, shards, LANES)
    for step, workers in ((20, 0), (31, 2)):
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
        ("streams.web(folder, nodesplitter=None).shuffle(80, seed=run.rank)", {}, "in different orders"),
        ("streams.Lines(paths[run.rank :: 2])", {"lanes": 2}, "take out its own split by rank"),
        ("Made(lambda id: id ^ run.rank if 20 <= id < 24 else id)", {}, "The ranks read other rows"),
        ("Made(lambda id: id, random.Random(run.rank).random)", {}, "in some fields only"),
        ("Made(lambda id: id // 10, random.Random(run.rank).random)", {}, "in some fields only"),
        ("Made(lambda id: id, rows=5)", {"batch_size": None}, "do not go round the 2 ranks"),
        ("Made(lambda id: id, rows=5)", {"batch_size": None, "lanes": 2}, "do not go round the 2 ranks"),
        ("Made(lambda id: random.SystemRandom().getrandbits(30))", {"lanes": 2}, "other rows each time"),
    ],
)
def test_ranks_that_would_repeat_or_lose_rows_are_refused(project, shards, stream, options, message):
    make = f"""
    import random
    class Made(torch.utils.data.IterableDataset):
        def __init__(self, id, noise=float, rows=80):
            self.id, self.noise, self.rows = id, noise, rows
        def __iter__(self):
            return ({{"id": self.id(id), "noise": self.noise()}} for id in range(self.rows))
    paths = streams.files(folder, "jsonl")
    return {{"train": ({stream}, {options})}}"""
    prepare(project, shards, make)
    results = [process.wait() for process in start_ranks(project, 2, "+exp=x")]
    assert all(each.code for each in results) and message in "".join(each.text for each in results)


UNEVEN = """
    import json, os, torch
    class Parts(torch.utils.data.IterableDataset):
        def __init__(self, sizes, own=None):
            self.sizes, self.own = sizes, own
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            part = info.id if info else self.own % len(self.sizes)
            return ({"id": sum(self.sizes[:part]) + row} for row in range(self.sizes[part]))
    def collate(rows):
        return [row.pop("id") for row in rows]
    def main(run):
        seen = {}
        run.track(seen=seen)
        for name, sizes in run.cfg.cases.items():
            lanes = {"lanes": len(sizes), "num_workers": int(name == "one step")} if "own" not in name else {}
            train = run.loader(name, Parts(list(sizes), None if lanes else run.rank), 4, collate_fn=collate, **lanes)
            for step, batch in run.enumerate(train):
                torch.distributed.all_reduce(torch.zeros(1))
                seen.setdefault(name, []).append(batch)
                if os.environ.get("STOP") == f"{name} {step}":
                    os.kill(os.getpid(), 15)
        open(f"seen-{run.rank}.json", "w").write(json.dumps(seen))
"""


def test_ranks_share_unequal_parts_and_the_last_rows_of_a_pass_also_across_a_stop(project):
    cases = {"another step": [19, 8], "one step": [13, 9], "small": [3, 0], "own": [3, 32, 7], "own one": [9, 4, 1]}
    project.experiment("x", UNEVEN, f"cases: {json.dumps(cases | {'tiny': [1, 0], 'own of all': [2]})}")
    stopped = [run_ranks(project, 3, "+exp=x", env={"STOP": at}, codes=143)[0] for at in ("another step 1", "own 2")]
    assert not warnings_in(*stopped, *run_ranks(project, 3, "+exp=x"))
    batches = seen(project, 3)
    assert batches.pop("tiny") == [[0]] * 3 and batches.pop("own of all") == [[0, 1]] * 3
    for name, sizes in cases.items():
        assert sorted(row for batch in batches[name] for row in batch) == list(range(sum(sizes))), name
        assert all(0 < len(batch) <= 5 for batch in batches[name]), name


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


def test_a_loader_that_one_rank_reads_alone_is_refused(project):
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
    results = [process.wait() for process in start_ranks(project, 2, "+exp=x")]
    assert all(each.code for each in results) and "rank 1 has not read its part" in results[0].text


def test_an_epoch_that_the_experiment_sets_stands(shards):
    rows = streams.hugging_face(shards, "jsonl").select_columns("id").shuffle(seed=0, buffer_size=8)
    loader, orders = seeded_loader(rows, streams.ROWS), []
    for epoch in (0, 5, 0, 5):
        rows.set_epoch(epoch)
        orders += ids(loader, 1)
    assert orders[:2] == orders[2:] and orders[0] != orders[1]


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


def one_pass(loader):
    return [int(each) for batch in loader for each in batch["id"]]


def in_pairs(rows):
    return {"id": rows["id"][::2]}


HELD_OUT = {
    "plain": lambda rows: (rows.take(27), rows.skip(27)),
    "shuffled before": lambda rows: (lambda mixed: (mixed.take(27), mixed.skip(27)))(rows.shuffle(3, buffer_size=9)),
    "shuffled after": lambda rows: (rows.take(27), rows.skip(27).shuffle(3, buffer_size=9).with_format("torch")),
    "in the middle": lambda rows: (rows.skip(5).take(30), rows.take(70).skip(35)),
    "packed": lambda rows: (lambda some: (some.take(20), some.skip(20)))(
        rows.map(in_pairs, batched=True, batch_size=3)
    ),
    "by index": lambda rows: [rows.filter(lambda _, i, held=held: (i < 9) == held, True) for held in (True, False)],
}


@pytest.mark.parametrize("options", [{}, {"lanes": 4, "shuffle": True, "buffer": 3}], ids=["no lanes", "lanes"])
@pytest.mark.parametrize("split", HELD_OUT)
def test_steps_that_count_rows_choose_the_same_ones_as_when_read_directly(shards, split, options, caplog):
    def make():
        return seeded_loader(part, 4, seed=1, num_workers=0, **options)

    for part in HELD_OUT[split](streams.hugging_face(shards, "jsonl").select_columns("id")):
        direct, loader = sorted(int(row["id"]) for row in part), make()
        assert sorted(one_pass(loader)) == sorted(one_pass(loader)) == direct
    ids(loader, 4)
    state, expected, resumed = loader.state_dict(), ids(loader, 3), make()
    resumed.load_state_dict(state)
    assert ids(resumed, 3) == expected and not [entry for entry in caplog.records if entry.name == "runner"]


def test_ranks_train_on_no_row_that_was_held_out(project, shards):
    code = """
        import json, streams
        from datasets.distributed import split_dataset_by_node
        def main(run):
            rows = streams.hugging_face(run.cfg.shards, "jsonl").select_columns("id")
            mixed, seen = rows.shuffle(3, buffer_size=9), {}
            cases = {
                "lanes": (rows, rows.skip(27), {"lanes": 4, "shuffle": True}),
                "split": (rows, split_dataset_by_node(rows.skip(27), run.rank, 2), {}),
                "shuffled and split": (mixed, split_dataset_by_node(mixed.skip(27), run.rank, 2), {}),
            }
            for name, (source, part, options) in cases.items():
                train = run.loader(name, part, 4, num_workers=0, **options)
                held = [row["id"] for row in source.take(27)] * (run.rank == 0)
                seen[name] = [held + [id for batch in train for id in batch["id"].tolist()] for _ in range(2)]
            open(f"seen-{run.rank}.json", "w").write(json.dumps(seen))
    """
    project.write("streams.py", Path(streams.__file__).read_text())
    project.experiment("x", code, f"shards: {shards}")
    run_ranks(project, 2, "+exp=x")
    for name, parts in seen(project, 2).items():
        assert sorted(parts[0] + parts[1]) == sorted(parts[2] + parts[3]) == EVERY_ROW, name


def test_lanes_still_divide_the_reading_of_a_stream_with_a_skip(shards):
    read = []
    rows = streams.hugging_face(shards, "jsonl").select_columns("id").map(lambda row: read.append(row["id"]) or row)
    assert sorted(one_pass(seeded_loader(rows.skip(12), 4, lanes=4, num_workers=0))) == EVERY_ROW[12:]
    assert len(read) <= streams.ROWS + 2 * 12


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda rows: rows, {"lanes": 2, "shuffle": True, "buffer": 1}),
        (lambda rows: rows.skip(3), {"lanes": 2, "shuffle": True, "buffer": 1}),
        (lambda rows: rows.shuffle(seed=0, buffer_size=1), {}),
    ],
)
def test_the_runs_seed_decides_the_order_of_shards(shards, make, options):
    rows = make(streams.hugging_face(shards, "jsonl").select_columns("id"))
    shard_of = [shard for shard, size in enumerate(streams.SIZES) for _ in range(size)]
    orders = [one_pass(seeded_loader(rows, 2, seed=seed, num_workers=0, **options)) for seed in (0, 1, 2, 0)]
    assert len({tuple(dict.fromkeys(shard_of[id] for id in order)) for order in orders}) == 3 and orders[0] == orders[3]


def tars(shards, part):
    return webdataset.WebDataset(streams.files(shards, "tar")[part], shardshuffle=False).decode().rename(id="cls")


@pytest.mark.parametrize("mix", ["RandomMix", "RoundRobin"])
def test_a_mix_does_not_end_in_the_lanes_that_have_no_shard_of_one_source(shards, mix):
    sources = [tars(shards, slice(2)).repeat(), tars(shards, slice(2, None))]
    rows = one_pass(seeded_loader(getattr(webdataset, mix)(sources), 4, lanes=4, num_workers=0))
    assert sorted(row for row in rows if row >= 20) == EVERY_ROW[20:] and set(rows) == set(EVERY_ROW)


@pytest.mark.parametrize("first", [lambda rows: rows, lambda rows: rows.repeat(None)], ids=["finite", "endless"])
def test_interleaved_streams_lose_no_row_in_the_lanes_where_one_source_is_short(first):
    def numbers(*shards):
        return datasets.IterableDataset.from_generator(
            lambda shards: ({"id": id} for shard in shards for id in shard), gen_kwargs={"shards": list(shards)}
        )

    rows = datasets.interleave_datasets([first(numbers(range(2), range(2, 20))), numbers(range(20, 35), range(35, 38))])
    assert set(one_pass(seeded_loader(rows, 4, lanes=2, num_workers=0))) >= set(range(20, 38))


def test_a_slice_of_a_webdataset_chooses_the_same_rows_as_when_read_directly(shards):
    rows = tars(shards, slice(None)).shuffle(30, seed=5).slice(25, None)
    assert sorted(one_pass(seeded_loader(rows, 4, lanes=4, num_workers=0))) == sorted(row["id"] for row in rows)


@pytest.mark.parametrize("options", [{}, {"lanes": 1}], ids=str)
@pytest.mark.parametrize(
    "shuffled",
    [
        lambda shards: tars(shards, slice(None)).shuffle(30),
        lambda shards: streams.hugging_face(shards, "jsonl").select_columns("id").shuffle(0, buffer_size=30),
    ],
    ids=["WebDataset", "Hugging Face"],
)
def test_a_shuffled_stream_has_a_new_order_in_each_repeat_and_the_same_in_each_attempt(shards, shuffled, options):
    rows = shuffled(shards).repeat(2)
    once, again = (one_pass(seeded_loader(rows, 4, num_workers=0, **options)) for _ in range(2))
    first, second = passes([{"id": once}])
    assert once == again and first != second and sorted(first) == sorted(second) == EVERY_ROW


SLOW_TO_READ_AGAIN = """
    import os, time, torch
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            for count, row in enumerate(range(info.id, 400, info.num_workers) if info else range(400)):
                if "SLOW" in os.environ and count < 60 and (not info or info.id == 1):
                    time.sleep(0.1)
                yield row
    def main(run):
        train = run.loader("train", Rows(), 1, num_workers=0, **({"lanes": 2} if run.world_size > 1 else {}))
        run.state(total=0)
        for step in run.steps(64):
            train.next()
            if step == 61 and "SLOW" not in os.environ:
                os.kill(os.getpid(), 15)
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_reading_a_stream_again_is_no_hang_nor_is_waiting_for_a_rank_that_does(project, ranks):
    project.experiment("x", SLOW_TO_READ_AGAIN)
    run_ranks(project, ranks, "+exp=x", codes=143)
    resumed = run_ranks(project, ranks, "+exp=x", "diagnostics.hang_seconds=4", env={"SLOW": 1})[0]
    assert "Resuming at step 62" in resumed.out


SLOW_TO_SEEK = """
    import os, time, torch
    class Rows(torch.utils.data.IterableDataset):
        at = 0
        def __iter__(self):
            while True:
                self.at += 1
                yield self.at
        def state_dict(self):
            return {"at": self.at}
        def load_state_dict(self, state):
            self.at, end = state["at"], time.monotonic() + 6
            while time.monotonic() < end:
                sum(range(200_000)), time.sleep(0.03)
    def main(run):
        train = run.loader("train", Rows(), 1, **run.cfg.options)
        run.state(total=0)
        for step in run.steps(9):
            if train.next() == 7:
                os.kill(os.getpid(), 15)
"""


@pytest.mark.parametrize("options", ["{}", "{lanes: 1, num_workers: 1}"])
def test_a_stream_that_works_at_seeking_is_no_hang(project, options):
    project.experiment("x", SLOW_TO_SEEK, f"options: {options}")
    project.run("+exp=x", code=143)
    assert "Resuming at step 7" in project.run("+exp=x", "diagnostics.hang_seconds=4").out


@pytest.mark.parametrize("options", [{}, {"lanes": 2}], ids=str)
def test_a_stream_that_reads_differently_on_a_resume_marks_the_run(project, options):
    code = f"""
        import os, torch
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(int(os.environ["FIRST"]), 99))
        def main(run):
            train = run.loader("train", Rows(), num_workers=0, **{options})
            run.state(total=0)
            for step in run.steps(6):
                if train.next() == 3:
                    os.kill(os.getpid(), 15)
    """
    project.experiment("x", code)
    project.run("+exp=x", env={"FIRST": 0}, code=143)
    assert "gave other rows" in project.run("+exp=x", env={"FIRST": 9}).text
    assert "finished*" in project.run("ls").out
