"""Install the package outside the checkout, as a user would, and run it. Arguments: any of wheel, sdist, git."""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def requirement_for(source, folder):
    if source == "git":
        return f"git+{ROOT.as_uri()}"
    # With no option, `build` makes the sdist and then the wheel from it.
    options, pattern = {"wheel": ([], "*.whl"), "sdist": (["--sdist"], "*.tar.gz")}[source]
    run(sys.executable, "-m", "build", *options, "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob(pattern))


def names_in(package, pattern):
    return {path.relative_to(package).as_posix().split(".")[0] for path in package.rglob(pattern)}


def check(source, folder):
    venv.create(folder / "venv", with_pip=True)
    scripts = folder / "venv" / "bin"
    run(scripts / "python", "-m", "pip", "install", requirement_for(source, folder), cwd=folder)

    package = Path(run(scripts / "python", "-c", "import radixlib; print(radixlib.__path__[0])", cwd=folder).strip())
    assert package.is_relative_to(folder), package
    assert (package / "py.typed").exists()
    assert names_in(package, "*.so") == names_in(ROOT / "radixlib", "*.pyx")
    for pattern in "*.py", "*.pyi", "*.toml":
        assert names_in(package, pattern) == names_in(ROOT / "radixlib", pattern)

    report = run(scripts / "radixlib", "simulate", "--policy", "round_robin,cache_aware", "--json", cwd=folder)
    round_robin, cache_aware = json.loads(report)["results"]
    assert cache_aware["hit_rate"] > round_robin["hit_rate"] > 0


if __name__ == "__main__":
    for source in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            check(source, Path(folder).resolve())
        print(f"installed from {source}: ok")
