"""The report's one page. A user's text is in it only as JSON, which the scripts turn into text nodes."""

import base64
import hashlib
import html
import time
from importlib.resources import files
from typing import Any

import orjson

from runner.files import strict

_SCRIPTS = ("elements", "details", "tables", "choice", "plot", "curves", "parameters", "media", "page", "served")


def as_json(data: dict[str, Any]) -> bytes:
    """Only scores can be NaN, which JSON has no number for."""
    scored = ("series", "search", "parameters")
    return orjson.dumps(
        data | {"experiments": [each | {key: strict(each[key]) for key in scored} for each in data["experiments"]]},
        option=orjson.OPT_NON_STR_KEYS,
    )


def render(data: dict[str, Any]) -> str:
    """With a `version` among the data, the page asks its server for later ones."""
    here = files(__package__)
    stored = as_json(data | {"written": time.strftime("%Y-%m-%d %H:%M")}).decode().replace("<", "\\u003c")
    scripts = [
        '"use strict";\n' + "\n".join((here / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
        # Last, since it takes a second to start, and the tables can be read meanwhile.
        (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
    ]
    allowed = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in scripts)
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src {allowed}"
    policy += "; connect-src 'self'" * ("version" in data)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{html.escape(data["title"])}</title><style>{(here / "page.css").read_text("utf-8")}</style></head>
<body><noscript>This report needs JavaScript. It loads nothing from the network.</noscript>
<script type="application/json" id="data">{stored}</script>
{"".join(f"<script>{script}</script>" for script in scripts)}</body></html>
"""
