"""Files that a command writes at the end of a long run."""

import os
import shutil
from pathlib import Path


def check_output_path(path: str | os.PathLike[str], what: str) -> None:
    """Raises now what `write_whole` would raise only after the run."""
    if not Path(path).parent.is_dir():
        raise ValueError(f"{what}'s folder {os.fspath(Path(path).parent)!r} does not exist")
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{what} {os.fspath(path)!r} exists, and is not a regular file")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise PermissionError(f"there is no permission to write {what} {os.fspath(path)!r}")


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """All or nothing, so that a full disk or Ctrl-C does not cost the file that was there."""
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".radixlib-{os.urandom(8).hex()}")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
