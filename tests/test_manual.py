"""Follows the tutorial and the README from a wheel, outside the checkout, and checks the manual's links."""

import os
import re
import shutil
import signal
import sys
import sysconfig
import urllib.request
from pathlib import Path

import pytest
from project import ROOT, record, wait_for

# What a command has shown by the time that its reader presses Ctrl-C.
INTERRUPTED = {"+exp=": "val_acc", "watch": "finished", "--serve": "Ctrl-C"}


class Reader:
    """Types commands into bash. There is no index, and a new venv finds the dependencies among those of the tests."""

    def __init__(self, project, clone):
        self.project, self.clone, self.folder, self.shown = project, clone, clone, ""
        self.env = {"PIP_NO_INDEX": 1, "PIP_NO_BUILD_ISOLATION": 0, "PIP_DISABLE_PIP_VERSION_CHECK": 1}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def type(self, line):
        command, _, note = line.partition("# ")
        script = f'cd "$0" && {command} && printf "\\n%s" "$PWD" "$PATH"'
        script = f'cd "$0" && exec {command}' if "Ctrl-C" in note else script
        process = self.project.start(self.folder, command=["bash", "-c", script], env=self.env)
        if "Ctrl-C" in note:
            sign = next(text for word, text in INTERRUPTED.items() if word in command)
            wait_for(lambda: sign in process.text or process.code is not None)
            for address in re.findall(r"http://127\S+", process.text):
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as page:
                    assert b"lr=0.001" in page.read()
            os.killpg(process.pid, signal.SIGINT)
        result = process.wait()
        assert result.code == (130 if "Ctrl-C" in note else 2 if note == "refused" else 0), line + result.text
        self.shown += result.text
        if result.code == 0:
            self.folder, self.env["PATH"] = result.out.splitlines()[-2:]
        if "-m venv" in command:
            (packages,) = self.clone.glob(".venv/lib/*/site-packages")
            (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
            for older in packages.glob("setuptools*"):  # With an index, pip would upgrade it.
                shutil.rmtree(older)

    def follow(self, page):
        """Gives what its commands have printed."""
        self.shown = ""
        for kind, block in re.findall(r"```(sh|diff)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            if kind == "diff":
                (old, new), file = (line[1:] for line in block.splitlines()), Path(self.folder, "experiments/mine.py")
                assert old in file.read_text()
                file.write_text(file.read_text().replace(old, f"{old}\n{new}"))
                continue
            for line in filter(None, block.splitlines()):
                self.type(line)
                self.folder = self.project.dir if line.endswith("Then, in any folder:") else self.folder
        return self.shown


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_tutorial_and_the_readme_work_as_they_are_written(project, clone):
    reader = Reader(project, clone)
    shown = reader.follow("docs/tutorial.md")
    for promised in ("result: 0.98", "saved at epoch", "Resuming at epoch", "The resume is proved", "Exact: "):
        assert promised in shown
    home = Path(reader.folder)
    assert [record(each.parent)["status"] for each in home.glob("runs/*/*/run.json")] == ["finished"] * 6
    assert (home / "report.html").exists()
    reader.type("python -c 'import runner; print(runner.__file__)'")
    assert re.search(rf"{re.escape(str(clone))}/.venv/lib/.*/runner/__init__.py", reader.shown)

    reader.folder = clone
    shown = reader.follow("README.md")
    for promised in ("The resume is proved", "4 finished", "4 trials: ", "higher is better"):
        assert promised in shown
    assert [record(folder)["name"] for folder in project.runs()] == ["foo"] * 5 + ["tuned"] * 4

    reader.folder = clone
    assert re.findall(r"`(make \w+)`", (ROOT / "README.md").read_text()) == ["make run", "make test"]
    reader.type("make run")
    reader.type("make -n test")  # It would run this suite.
    assert len(list(clone.glob("runs/foo/*/checkpoints/best.pt"))) == 1 and "-m pytest" in reader.shown


def test_every_link_leads_to_a_page_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            broken += [] if target.exists() and anchor in anchors else [f"{page.name}: {name}#{anchor}"]
    assert broken == []
