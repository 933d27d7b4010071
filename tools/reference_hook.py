"""The MkDocs hook that fills each ``<!-- reference: NAME -->`` marker in docs/reference."""

from __future__ import annotations

import re

from reference_commands import commands_page
from reference_python import python_page
from reference_yaml import yaml_page

_PAGES = {"commands": commands_page, "python": python_page, "yaml": yaml_page}


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"(?m)^<!-- reference: (\w+) -->$", lambda match: _PAGES[match[1]](), markdown)
