"""`logger=tensorboard`."""

import json
import os
import time
from pathlib import Path

from runner.logger.sender import Feed, Sender

__all__ = ["TensorBoard"]

__all__ = ["TensorBoard"]

SUFFIX = ".runner"  # Tells our event files from those of a user's own SummaryWriter.


class TensorBoard(Sender):
    """Writes the config and the rows to an event file in the run's `tensorboard` folder."""

    def __init__(self, timeout: float = 60) -> None:
        super().__init__("tensorboard", _send, timeout)


def _send(feed: Feed) -> None:
    import PIL.Image
    import yaml
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.compat.proto.types_pb2 import DT_STRING
    from tensorboard.summary.writer.record_writer import RecordWriter

    def summary(tag: str, value: object) -> Summary.Value:
        if isinstance(value, int | float):
            return Summary.Value(tag=tag, simple_value=float(value))
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        block = "".join(f"    {line}\n" for line in text.splitlines())  # Code, so not read as Markdown.
        return Summary.Value(
            tag=tag,
            tensor={"dtype": DT_STRING, "string_val": [block.encode(errors="replace")]},
            metadata={"plugin_data": {"plugin_name": "text"}},
        )

    def media(tag: str, kind: str, path: Path) -> Summary.Value:
        if kind == "image":
            with PIL.Image.open(path) as picture:
                size = {"width": picture.width, "height": picture.height}
            return Summary.Value(tag=tag, image=size | {"encoded_image_string": path.read_bytes()})
        stored = json.loads(path.read_bytes())
        edges, counts = stored["edges"], stored["counts"]
        whole = {"min": edges[0], "max": edges[-1], "num": sum(counts)}
        return Summary.Value(tag=tag, histo=whole | {"bucket_limit": edges[1:], "bucket": counts})

    # The file is written afresh: TensorBoard can only cut a history at a step, and the rows that stand may
    # end in the middle of one. A dashboard that is open goes on to a file whose name sorts later.
    for earlier in feed.folder.glob(f"events.out.tfevents.*{SUFFIX}"):
        os.truncate(earlier, 0)  # Deleting it would stall a dashboard that is reading it.
    now = time.time()
    with open(feed.folder / f"events.out.tfevents.{now:017.6f}{SUFFIX}", "wb") as file:
        records = RecordWriter(file)

        def write(wall_time: float, **fields: object) -> None:
            records.write(Event(wall_time=wall_time, **fields).SerializeToString())

        write(now, file_version="brain.Event:2")
        write(now, session_log=SessionLog(status=SessionLog.START))  # Makes it drop what it had read.
        config = yaml.safe_dump(feed.config, sort_keys=False, allow_unicode=True)
        write(now, summary=Summary(value=[summary("config", config)]))
        for rows in feed.batches():
            for row in rows:
                step, wall_time = row.pop("step"), row.pop("time")
                values = [media(*each) for each in feed.take_media(row)]
                values += [summary(tag, value) for tag, value in row.items() if value is not None]
                write(wall_time, step=step, summary=Summary(value=values))
            file.flush()
