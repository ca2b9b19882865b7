"""The code in the pages of the manual."""

import re
import textwrap

from helpers import TESTS

ROOT = TESTS.parent
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def code_of(page, languages=("python",)):
    """The blocks of a page, such as "docs/loading.md", in their order."""
    blocks = FENCE.findall((ROOT / page).read_text())
    return [textwrap.dedent(code) for language, code in blocks if language in languages]
