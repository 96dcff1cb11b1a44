"""Runs the Python blocks of a Markdown page, in order and in one namespace."""

import ast
import asyncio
import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each block's code, padded so that a traceback gives the line of the page."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        for block in _BLOCK.finditer(text)
    ]


def run(page):
    script = sys.modules["__main__"] = ModuleType("__main__")
    sys.path[0] = str(Path.cwd())
    with asyncio.Runner() as runner:
        for block in blocks(page):
            code = compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if (awaiting := eval(code, vars(script))) is not None:
                runner.run(awaiting)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
