"""A Griffe extension for the API page. It marks the docstrings' `>>>` examples as code.

Markdown would otherwise show them as nested quotations, and the docstrings have no fences of their
own because `help()` would print them.
"""

import re

import griffe

EXAMPLE = re.compile(r"^( *)>>> .*(?:\n.+)*", re.MULTILINE)  # up to the next blank line


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
