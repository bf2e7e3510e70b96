"""The samples of the manual that need a live service, which the test of the manual itself leaves out."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def sample_that_needs(service):
    manual = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    (code,) = re.findall(rf'```python title="needs {service}"\n(.*?)```', manual, re.DOTALL)
    return code
