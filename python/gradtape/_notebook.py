"""Showing a run in a notebook."""

import html
import sys
from typing import Any

_FRAME = (
    '<div style="height: 760px; resize: vertical; overflow: hidden">'
    '<iframe sandbox="allow-scripts" title="gradtape" style="width: 100%; height: 100%; border: 0" srcdoc="{}">'
    "</iframe></div>"
)
_TEXT = "<details><summary>The answer as text, with exact numbers</summary><pre>{}</pre></details>"


def shell() -> Any:
    """IPython's, if one is running."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def shows_html() -> bool:
    return hasattr(shell(), "kernel")


def embedded(page: str, text: str) -> str:
    """In a frame, so that no two pages share a style or a key. The text outlasts a notebook that strips frames."""
    return _FRAME.format(html.escape(page)) + _TEXT.format(html.escape(text))


def show(page: str, text: str) -> None:
    shell().display_pub.publish({"text/html": embedded(page, text), "text/plain": text.rstrip()})
