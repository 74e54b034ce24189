"""Whether a metric is better high or low."""

import re

from runner.errors import RunnerError
from runner.spelling import KEY

_WORDS = {
    "min": "loss losses err error ppl perplexity nll mse rmse mae wer cer fid bpc bpb seconds latency",
    "max": "acc accuracy top f1 auc auroc map iou miou dice precision recall bleu psnr reward return",
}
_MODES = {word: mode for mode, words in _WORDS.items() for word in words.split()}
_NEUTRAL = re.compile(
    r"val|valid|validation|test|train|eval|dev|mean|avg|average|total|epoch|step|ema|best|final|macro|micro"
    r"|weighted|score|rate|top|at|k"
)


def usual_mode(metric: str) -> str | None:
    """`min` or `max` for a name that leaves no doubt, such as `top5_error` or `acc/val`, but not `reward_std`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"m(?=AP|IoU)|Io(?=U)", lambda part: part[0].upper(), metric))
    words = re.findall(r"f1|[^\W\d_]+", spaced.lower())
    if any(word.startswith(("neg", "minus", "inv")) for word in words):
        return None
    last = next((word for word in reversed(words) if not _NEUTRAL.fullmatch(word)), "")
    return _MODES.get(last) or ("max" if "top" in words and not last else None)


def unclear_mode(monitor: str) -> RunnerError:
    return RunnerError(
        f"{KEY}checkpoint.monitor is {monitor}, and its name does not say whether higher or lower is better.\n"
        f"  Add {KEY}checkpoint.mode=max or {KEY}checkpoint.mode=min."
    )
