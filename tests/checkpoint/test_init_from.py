"""`init_from`: which weights it names, and how they fit."""

import shutil

import pytest
import torch
from project import Project, record
from safetensors.torch import save_file

from runner import Run, RunnerError
from runner.checkpoint.initial import InitialWeights
from runner.checkpoint.storage import WeightsSource
from runner.launch.init_digest import weights_digest
from runner.launch.init_source import initial_weights

CHAINED = """
    import torch
    def main(run):
        model = torch.nn.Linear(1, 1)
        if run.cfg.init_from is None:
            model.weight.data.fill_(100 * run.cfg.seed + run.cfg.width)
        run.track(model=model)
        first = model.weight.item()
        for step in run.steps(3):
            model.weight.data += 1000
            if step == run.cfg.stop:
                run.stop()
        return first
"""
LONG = [f"+a_key_with_a_long_name_{n}=a_value_that_is_as_long" for n in range(2)]


@pytest.fixture(scope="module")
def chained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("chained"))
    project.experiment("x", CHAINED, "width: 8\ndata_seed: 0\nstop: -1\nlr: 0.1")
    project.run("+exp=x", "name=pre", "width=64", "data_seed=1")
    project.run("+exp=x", "name=pre", "width=64", "seed=1", "lr=1e-5")
    project.run("+exp=x", "name=pre", "seed=10", *LONG)
    yield project
    project.close()


def named(project, text):
    config = {"init_from": str(project.dir / text), "directory": {"root": str(project.dir / "runs")}}
    return initial_weights(config, needed=True).path


def test_a_pattern_chains_runs_by_their_seeds_whatever_their_folders_are_called(chained):
    assert not any("seed=10" in folder.name or "seed=0" in folder.name for folder in chained.runs("runs/pre"))
    chained.run("-m", "+exp=x", "name=post", "seed=0,1,10", "init_from=runs/pre/*seed=${seed}-*")
    results = {record(folder)["params"]["seed"]: record(folder)["result"] for folder in chained.runs("runs/post")}
    assert results == {0: 3064, 1: 3164, 10: 4008}


@pytest.mark.parametrize(
    ("pattern", "seed"),
    [
        ("*width=64*seed=0-*", 0),
        ("*seed=1,width=64-*", 1),
        ("*seed=1*", 1),
        ("*lr=1e-5*", 1),
        ("*lr=0.00001-*", 1),
        ("*width=8,*", 10),
        ("*seed=10-*/checkpoints/latest.pt", 10),
        ("*seed=10-*@3", 10),
        ("data_*", 0),
    ],
)
def test_a_pattern_takes_any_keys_in_any_order(chained, pattern, seed):
    assert record(named(chained, f"runs/pre/{pattern}").parents[1])["params"]["seed"] == seed


def test_a_pattern_that_leaves_a_choice_is_refused_with_one_that_does_not(chained):
    with pytest.raises(RunnerError, match=r"(?s)matches 2 paths.*They differ in .*seed") as refusal:
        named(chained, "runs/pre/*width=64-*")
    assert named(chained, str(refusal.value).rpartition("init_from=")[2].rstrip("'")).exists()
    with pytest.raises(RunnerError, match="Nothing matches"):
        named(chained, "runs/pre/*seed=7-*")


def test_an_unfinished_run_serves_only_with_a_step(chained):
    chained.run("+exp=x", "name=cut", "stop=1", code=75)
    source = chained.only_run("runs/cut")
    remedy = chained.refused("+exp=x", "init_from=cut").split()[-1].strip("'")
    assert remedy.endswith("@2") and "result: 2008.0" in chained.run("+exp=x", remedy).out
    for path in (source / "checkpoints", source / "checkpoints/latest.pt"):
        with pytest.raises(RunnerError, match="has not finished"):
            named(chained, path)
    assert named(chained, source / "checkpoints/step-2.pt") == named(chained, f"{source}@2")
    with pytest.raises(RunnerError, match=r"no checkpoint of step 3\. It has: .*2"):
        named(chained, f"{source}@3")


def test_the_digest_follows_the_weights_and_not_their_files(tmp_path):
    def digests(folder, value):
        with Run(folder) as run:
            run.track(model=(weights := {"weight": torch.full((2,), value)}))
            for _ in run.steps(1):
                run.log(text=folder.name)
        torch.save(weights, folder / f"{folder.name}.pt")
        save_file(weights, folder / "model.safetensors")
        names = ("checkpoints/latest.pt", f"{folder.name}.pt", "model.safetensors", "")
        return [weights_digest(WeightsSource(folder / name)) for name in names]

    first = digests(tmp_path / "first", 1.0)
    assert digests(tmp_path / "and again", 1.0) == first and not set(digests(tmp_path / "other", 2.0)) & set(first)


def test_a_finished_run_is_refused_once_its_source_has_other_weights(chained):
    source, command = ("+exp=x", "directory=named", "name=source"), ("+exp=x", "name=tuned", "init_from=runs/source")
    chained.run(*source)
    chained.run(*command)
    chained.run(*source, "overwrite=true")
    assert not chained.run(*command).err
    chained.run(*source, "seed=2", "overwrite=true")
    assert "weights that have changed since" in chained.refused(*command)
    assert "result: 3008.0" in chained.run(*command, "code=current").out
    assert "result: 3208.0" in chained.run(*command, "overwrite=true").out


def test_a_resume_is_refused_or_marked_once_its_file_has_other_weights(chained):
    command = ("+exp=x", "name=halted", "stop=1", "init_from=file.safetensors")
    save_file({"weight": torch.ones(1, 1)}, chained.dir / "file.safetensors")
    chained.run(*command, code=75)
    folder = chained.only_run("runs/halted")
    save_file({"weight": torch.zeros(1, 1)}, chained.dir / "file.safetensors")
    for again in (command, (f"resume={folder}",), (f"resume={folder}", "stop=7")):
        assert "weights that have changed since" in chained.refused(*again)
    chained.run(*command, "code=current")
    assert "init_from names have changed" in record(folder)["inexact"][0]
    assert "has finished already" in chained.run(*command).out


FOLDS = """
    import copy, torch
    def main(run):
        run.track(model=(model := torch.nn.Linear(32, 32, bias=False)))
        start, firsts = copy.deepcopy(model), []
        for fold in range(2):
            if fold:
                run.track(model=(model := eval(run.cfg.later)))
            firsts.append(model.weight[0, 0].item())
            for step in run.steps(1):
                model.weight.data.neg_()
        return firsts
"""


def test_a_later_model_may_be_a_copy_and_is_refused_if_it_starts_afresh(project):
    project.experiment("x", FOLDS, "later: copy.deepcopy(start)\ninit_from: ones.pt")
    torch.save({"weight": torch.ones(32, 32)}, project.dir / "ones.pt")
    assert "result: [1.0, 1.0]" in project.run("+exp=x").out
    assert "result: [1.0, -1.0]" in project.run("+exp=x", "later='copy.deepcopy(model)'").out
    for _ in ("at first", "on a resume"):
        assert "later model has other" in project.run("+exp=x", "later='torch.nn.Linear(32, 32)'", code=2).err


def test_a_resume_without_its_weights_is_refused_if_it_reads_an_untracked_copy_of_them(project):
    code = """
        import copy, torch
        def main(run):
            run.track(model=(model := torch.nn.Linear(1, 1, bias=False)))
            teacher = copy.deepcopy(model)
            for step in run.steps(3):
                model.weight.data += teacher.weight.data
                if step == 1:
                    run.stop()
            return model.weight.item()
    """
    project.experiment("x", code, "init_from: ones.pt")
    torch.save({"weight": torch.ones(1, 1)}, project.dir / "ones.pt")
    project.run("+exp=x", code=75)
    (project.dir / "ones.pt").unlink()
    assert "teacher.weight" in project.run("+exp=x", code=2).err


def start(path, **modules):
    weights = InitialWeights(WeightsSource(path), optional=False)
    weights.apply(modules)
    weights.check_used()
    return modules["model"]


def layers(*widths):
    return torch.nn.Sequential(*(torch.nn.Linear(4, width) for width in widths))


@pytest.mark.parametrize(
    ("saved", "built", "fits"),
    [
        ((4, 4, 2), (4, 4, 3), True),
        ((4,), (4, 9, 9), True),
        ((4, 9, 9), (4,), True),
        ((90, 2, 2), (90, 3, 3), False),
        ((4, 4, 90), (4, 4, 99), False),
    ],
    ids=["a new head", "a backbone", "a part of the file", "few tensors", "few numbers"],
)
def test_weights_of_which_under_half_fit_are_refused(tmp_path, saved, built, fits):
    torch.save((source := layers(*saved)).state_dict(), path := tmp_path / "weights.pt")
    if fits:
        assert torch.equal(start(path, model=layers(*built))[0].weight, source[0].weight)
    else:
        with pytest.raises(RunnerError, match="under half of the weights fit model"):
            start(path, model=layers(*built))
        InitialWeights(WeightsSource(path), optional=True).apply({"model": layers(*built)})  # As on a resume.


def test_a_model_that_gets_nothing_is_refused_unless_the_weights_are_another_modules(tmp_path):
    head, path = torch.nn.Linear(1, 1), tmp_path / "weights.pt"
    torch.save({"head": head.state_dict()}, path)
    start(path, model=layers(4), head=head)
    torch.save({"head": head.state_dict(), "model": {"renamed": torch.ones(1)}}, path)
    with pytest.raises(RunnerError, match="unexpected keys: renamed"):
        start(path, model=layers(4), head=head)


def test_one_shard_of_several_is_refused(tmp_path):
    save_file(layers(4).state_dict(), path := tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(RunnerError, match="one of 2 shards"):
        start(path, model=layers(4, 4))


def test_a_checkpoint_without_its_frozen_weights_needs_the_same_ones(project):
    code = """
        import torch
        def main(run):
            model = torch.nn.Sequential(torch.nn.Linear(1, 1).requires_grad_(False), torch.nn.Linear(1, 1))
            run.track(model=model)
            list(run.steps(1))
    """
    project.experiment("x", code)
    project.run("+exp=x", "checkpoint.frozen=skip")
    assert "init_from" not in project.run("+exp=x", "name=same", "init_from=x").err
    assert "runner export" in project.refused("+exp=x", "name=other", "seed=1", "init_from=x")


def tiny(kind, head="", **more):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
    if kind == "Mixtral":
        sizes |= {"vocab_size": 16, "num_key_value_heads": 2, "num_local_experts": 2}
    else:
        sizes |= {"image_size": 8, "patch_size": 4}
    model = getattr(transformers, kind + (head or "Model"))(getattr(transformers, f"{kind}Config")(**sizes, **more))
    return scrambled(model)


def scrambled(model):
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def adapted(model, **more):
    import peft

    targets = [name for name, each in model.named_modules() if type(each) is torch.nn.Linear and "layer" in name]
    return scrambled(peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": targets} | more)))


def differing(first, second):
    theirs = second.state_dict()
    return [key for key, value in first.state_dict().items() if not torch.equal(value, theirs[key])]


@pytest.mark.slow
def test_hugging_face_folders_load_by_their_librarys_own_mapping(tmp_path, caplog):
    for kind, head in (("ViT", ""), ("Dinov2", "ForImageClassification"), ("Mixtral", "ForCausalLM")):
        (source := tiny(kind, head)).save_pretrained(tmp_path / kind)
        model, generator = tiny(kind, head), torch.get_rng_state()
        assert not differing(start(tmp_path / kind, model=model), source)
        assert torch.equal(torch.get_rng_state(), generator) and "init_from: model has" not in caplog.text
    (source := tiny("ViT", "ForImageClassification")).save_pretrained(tmp_path / "head")
    model = tiny("ViT", "ForImageClassification", num_labels=5)
    head = model.classifier.weight.clone()
    assert not differing(start(tmp_path / "head", model=model).vit, source.vit)
    assert torch.equal(model.classifier.weight, head) and "another shape, left as they were: classifier" in caplog.text
    assert not differing(source.vit, start(tmp_path / "head", model=tiny("ViT")))
    assert "missing keys: pooler" in caplog.text
    with pytest.raises(RunnerError, match="under half"):
        start(tmp_path / "Dinov2", model=tiny("ViT", "ForImageClassification"))


@pytest.mark.slow
def test_a_base_and_its_adapter_load_apart_or_together(tmp_path):
    kind, dora = ("ViT", "ForImageClassification"), {"use_dora": True, "modules_to_save": ["classifier"]}
    source = adapted(tiny(*kind), **dora)
    source.save_pretrained(tmp_path / "adapter")
    base = tiny(*kind)
    plain = {
        key.replace(".base_layer", "").replace(".original_module", ""): v
        for key, v in source.base_model.model.state_dict().items()
    }
    base.load_state_dict(plain, strict=False)
    base.save_pretrained(tmp_path / "base")

    model = start(tmp_path / "base", model=adapted(tiny(*kind), **dora))
    assert all("lora_" in key or "modules_to_save" in key for key in differing(model, source))
    assert all("original_module" in key for key in differing(start(tmp_path / "adapter", model=model), source))
    both = shutil.copytree(
        tmp_path / "adapter", shutil.copytree(tmp_path / "base", tmp_path / "both"), dirs_exist_ok=True
    )
    source.active_peft_config.base_model_name_or_path = str(tmp_path / "base")
    source.save_pretrained(tmp_path / "linked", save_embedding_layers=False)
    for folder in (both, tmp_path / "linked"):
        assert not differing(start(folder, model=adapted(tiny(*kind), **dora)), source)

    for model in (tiny(*kind), adapted(tiny(*kind), modules_to_save=["classifier"]), adapted(tiny(*kind), r=4, **dora)):
        with pytest.raises(RunnerError, match="adapter that does not fit"):
            start(both, model=model)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(RunnerError, match="the model has random weights"):
        start(tmp_path / "linked", model=adapted(tiny(*kind), **dora))
