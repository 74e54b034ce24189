"""`python -m runner tag`: a run's tags and its note."""

import argparse

from runner.directory.tags import Tags, change_tags
from runner.errors import RunnerError, suggest
from runner.results import load_run
from runner.results.selection import check_are_local
from runner.results.tables import printable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner tag", description="Add or remove a run's tags, or set its note. With neither, print them."
    )
    parser.add_argument("run", metavar="RUN", help="a run's folder, or the start of its hash")
    parser.add_argument("tags", nargs="*", metavar="TAG", help="tags to add")
    parser.add_argument("--remove", action="append", default=[], metavar="TAG", help="may be repeated")
    parser.add_argument("--note", metavar="TEXT", help="replaces the note; '' removes it")
    parser.add_argument("--root", default="runs", help="where hashes are looked up (default: runs)")
    args = parser.parse_intermixed_args(argv)

    check_are_local([args.run, args.root], "tag")
    run = load_run(args.run, args.root)
    for tag in args.tags:
        if not tag or tag != tag.strip() or "," in tag or not tag.isprintable():
            raise RunnerError(
                f"{tag!r} cannot be a tag: --where could not name it.\n"
                "  Give each tag as a word of its own, without commas or control codes. Longer text goes in --note."
            )
    for tag in (tag for tag in args.remove if tag not in run.tags):
        raise RunnerError(printable(f"{run.dir} has no tag {tag}. {suggest(tag, run.tags)}"))
    now = Tags(run.tags, run.note)
    if args.tags or args.remove or args.note is not None:
        try:
            now = change_tags(run.dir, args.tags, args.remove, args.note)
        except OSError as error:
            raise RunnerError(printable(f"The tags of {run.dir} cannot be written: {error.strerror}")) from None
    print(printable(f"tags: {', '.join(now.tags) or '(none)'}"), printable(f"note: {now.note or '(none)'}"), sep="\n")
    return 0
