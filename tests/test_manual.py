"""Follows the tutorial, and checks the manual's links."""

import os
import re
import shlex
import signal

import pytest
from project import ROOT, record, wait_for


@pytest.mark.slow
def test_the_tutorial_works_as_it_is_written(project):
    text = (ROOT / "docs/tutorial.md").read_text().partition("## 2.")[2]
    shown = []
    for kind, block in re.findall(r"```(sh|diff)\n(.*?)```", text, re.DOTALL):
        if kind == "diff":
            old, new = (line[1:] for line in block.splitlines())
            project.edit("experiments/mine.py", old, f"{old}\n{new}")
            continue
        for command, _, note in (line.partition("# ") for line in block.splitlines()):
            process = project.start(*shlex.split(command.removeprefix("python -m runner")))
            if note == "press Ctrl-C":
                wait_for(lambda process=process: "val_acc" in process.text)
                os.killpg(process.pid, signal.SIGINT)
            shown.append(process.wait())
            assert shown[-1].code == {"press Ctrl-C": 130, "refused": 2}.get(note, 0), shown[-1].text
    everything = "".join(result.text for result in shown)
    for promised in (
        "result: 0.98",
        "saved at epoch",
        "Resuming at epoch",
        "The resume is proved",
        "Exact: ",
    ):
        assert promised in everything
    assert [record(folder)["status"] for folder in project.runs()] == ["finished"] * 6
    assert (project.dir / "report.html").exists()


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name}: {name}#{anchor}"
