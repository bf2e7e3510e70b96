"""The samples that need a live service, which the tests of the manual itself leave out."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def samples_titled(title):
    """Today's manual's, and those of the releases' manuals that differ from it."""
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("tests/released/*/samples.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    samples = list(dict.fromkeys(re.findall(rf'```python title="{title}"\n(.*?)```', text, re.DOTALL)))
    assert samples
    return samples
