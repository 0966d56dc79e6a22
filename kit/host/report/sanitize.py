"""A notebook's own HTML, reduced to what cannot run, load or restyle anything.

nbconvert's `clean_html` would escape headings and table heads, and drop embedded pictures.
"""

from __future__ import annotations

import re

from bs4 import BeautifulSoup, Tag
from bs4.element import PreformattedString
from markupsafe import Markup

from kit.host.report.text import printable

_KEPT = re.compile(
    r"a|b|blockquote|br|caption|code|d[dlt]|del|details|div|em|figcaption|figure|h[1-6]|hr|i|img"
    r"|kbd|li|[ou]l|p|pre|progress|s|small|span|strong|su[bp]|summary|table|t[dhr]|t(body|foot|head)"
)
_DROPPED_WHOLE = ("script", "style", "template", "title")
_ATTRIBUTES = {  # and what their values must match
    "href": re.compile(r"https?://|#"),
    "src": re.compile(r"data:image/"),
    # The kit's own classes, and Pygments' short ones. Others could pose as a part of the page.
    "class": re.compile(r"(kit-[\w-]+ ?)+$|highlight$|[a-z][a-z0-9]{0,2}$"),
    **dict.fromkeys(
        ("alt", "title", "colspan", "rowspan", "start", "value", "max"), re.compile("")
    ),
}


def inert_html(html: str) -> Markup:
    """Also closes what was left open, so that one output cannot swallow the page."""
    soup = BeautifulSoup(
        f"<div>{printable(html)}</div>", "html.parser", multi_valued_attributes=None
    )
    for node in list(soup.descendants):
        if isinstance(node, PreformattedString):  # comments and declarations
            node.extract()
        elif isinstance(node, Tag):
            _disarm(node)
    return Markup(soup.decode())


def _disarm(tag: Tag) -> None:
    if tag.name in _DROPPED_WHOLE:
        tag.extract()
    elif not _KEPT.fullmatch(tag.name):
        tag.unwrap()
    else:
        tag.attrs = {
            name: value
            for name, value in tag.attrs.items()
            if name in _ATTRIBUTES and _ATTRIBUTES[name].match(str(value))
        }
