"""The code samples of the manual."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def samples_titled(title):
    """Today's manual's, and those of the releases' manuals that differ from it."""
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("tests/released/*/samples.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    samples = list(dict.fromkeys(re.findall(rf'```python title="{title}"\n(.*?)```', text, re.DOTALL)))
    assert samples
    return samples


def samples_in(text):
    """A block with a title needs a live service, and has a test of its own."""
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def samples_of(page):
    return samples_in(page.read_text(encoding="utf-8"))


def run_samples(samples, folder, environment):
    """In a process of their own, because samples register policies."""
    script = folder / "samples.py"
    script.write_text("\n".join(samples), encoding="utf-8")
    command = [sys.executable, "-W", "error::ResourceWarning", script]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert "Exception ignored" not in run.stderr
