"""The samples of the manual that need a live service, which the test of the manual itself leaves out."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "integrations.md"


def sample_that_needs(service):
    (code,) = re.findall(rf'```python title="needs {service}"\n(.*?)```', PAGE.read_text(encoding="utf-8"), re.DOTALL)
    return code
