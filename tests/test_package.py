"""The shape of the package: which way imports point, and what is public."""

import ast
import graphlib
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import public, stubs

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "radixlib"
SHARED = {"errors", "events", "_extras", "_specs", "_types", "_units"}
# "" is the package itself, with the public names.
MAY_IMPORT = {
    "_core": set(),
    "cache": {"_core"},
    "routing": {"_core"},
    "gateway": {"_core"},
    "integrations": {"", "_core", "cache", "routing", "gateway"},
    "serve": {"", "routing", "gateway", "integrations"},
    "replay": {"", "_core", "gateway"},
    "cli": {"", "replay", "serve"},
}
# Top down. A folder imports only those after it, and no compiled module of the part's own files.
INNER_FOLDERS = {
    "cache": ["_leases", "_cache", "_layers", "eviction", "_store"],
    "routing": ["_queue", "_launch", "policies", "_selectors", "_replicas", "_fleet", "_index"],
    "serve": ["_http", "_requests", "_workers"],
    "replay": ["_bounds", "_simulation", "_reading", "_common"],
}


def parts_imported_by(path):
    text = path.read_text(encoding="utf-8")
    assert not re.search(r"^\s*from \.", text, re.MULTILINE), f"{path} has a relative import"
    return set(re.findall(r"^\s*(?:from|import|cimport) radixlib\.?(\w*)", text, re.MULTILINE))


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    paths = [path for path in [*SOURCE.glob(f"{part}.py"), *SOURCE.glob(f"{part}/**/*")] if path.is_file()]
    sources = [path for path in paths if path.suffix in (".py", ".pyx", ".pxd")]
    assert sources
    for path in sources:
        assert parts_imported_by(path) <= MAY_IMPORT[part] | SHARED | {part}, path


@pytest.mark.parametrize("part", INNER_FOLDERS)
def test_an_inner_folder_imports_only_those_below_it(part):
    order = INNER_FOLDERS[part]
    assert {path.parent.name for path in SOURCE.glob(f"{part}/*/__init__.py")} == set(order)
    python_files = {path.stem for path in SOURCE.glob(f"{part}/*.py")}
    for level, folder in enumerate(order):
        for path in SOURCE.glob(f"{part}/{folder}/**/*.p[yx]*"):
            if path.suffix != ".pyc":
                imported = re.findall(rf"^\s*from radixlib\.{part}\.(\w+)", path.read_text("utf-8"), re.MULTILINE)
                assert set(imported) - python_files <= set(order[level:]), path


def test_each_compiled_module_that_python_imports_has_a_stub():
    sources = [path.read_text("utf-8") for path in SOURCE.rglob("*") if path.suffix in (".py", ".pyi")]
    for module in {name for text in sources for name in re.findall(r"^\s*from radixlib\.([\w.]+) import", text, re.M)}:
        path = SOURCE.joinpath(*module.split("."))
        assert path.with_suffix(".pyi").exists() or not path.with_suffix(".pyx").exists(), module


def imports_of(path):
    """The full names, wherever in the file they are imported."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names.update(prefix + alias.name for alias in node.names)
    return names


def test_replay_uses_the_public_api_only():
    for path in SOURCE.glob("replay/**/*.py"):
        assert parts_imported_by(path) <= {"", "gateway", "replay", "_units", "_core"}, path
        assert all(".arguments." in name for name in imports_of(path) if "._core." in name), path


def test_only_the_servers_edge_knows_an_http_library():
    users = [path for path in SOURCE.rglob("*.py") if any(name.startswith("aiohttp") for name in imports_of(path))]
    assert {path.parent for path in users} == {SOURCE / "serve/_http"}


@pytest.mark.parametrize("part", ["serve", "replay", "cli", "gateway"])
def test_no_modules_import_each_other_in_a_ring(part):
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCE.glob(f"{part}/**/*.py")}
    graph = {
        module: {each for name in imports_of(path) for each in (name, name.rpartition(".")[0]) if each in paths}
        for module, path in paths.items()
    }
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()  # raises at a ring


def test_tests_and_benchmarks_share_only_the_support_folder():
    for path in [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]:
        own = ".".join(path.relative_to(ROOT).parts[:2]) if "fuzz" in path.parts else "tests.support"
        own = "benchmarks" if path.is_relative_to(ROOT / "benchmarks") else own
        for name in imports_of(path):
            assert name.startswith((own, "tests.support")) or not name.startswith(("tests", "benchmarks")), path


def test_every_part_has_a_place_in_that_order():
    parts = {path.stem for path in SOURCE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}
    assert parts - {"__init__", "__main__"} <= SHARED | set(MAY_IMPORT)


def test_importing_loads_no_extra(child_environment):
    script = "import sys, radixlib; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", script], env=child_environment, capture_output=True, text=True)
    assert "numpy" in loaded.stdout.split()
    assert not {"msgspec", "zmq", "matplotlib", "ray", "torch", "tqdm", "aiohttp"} & set(loaded.stdout.split())


def test_a_plain_import_reaches_every_public_module(child_environment):
    names = ["events.BlockStored", "gateway.prompt_of", "integrations.kv_events.decode_batch", "replay.simulate"]
    script = "; ".join(["import radixlib", *(f"radixlib.{name}" for name in names)])
    subprocess.run([sys.executable, "-c", script], env=child_environment, check=True)


def test_an_uncompiled_checkout_says_what_to_do(tmp_path):
    shutil.copytree(SOURCE, tmp_path / "radixlib", ignore=shutil.ignore_patterns("*.so", "*.pyd", "__pycache__"))
    run = subprocess.run([sys.executable, "-c", "import radixlib"], cwd=tmp_path, capture_output=True, text=True)
    assert "make build" in run.stderr


def is_documented(thing):
    """Cython puts a signature where a docstring would be, and dataclasses do the same."""
    doc = inspect.getdoc(thing) or ""
    return bool(doc) and not re.fullmatch(r"[\w.]+\(.*\)", doc, re.DOTALL)


@pytest.mark.parametrize("module_name", public.MODULES)
def test_every_public_name_has_a_docstring(module_name):
    things = public.definitions_in(module_name)
    for name, cls in list(things.items()):
        for member, thing in vars(cls).items() if inspect.isclass(cls) else ():
            if not member.startswith("_") and (inspect.isroutine(thing) or isinstance(thing, property)):
                things[f"{name}.{member}"] = getattr(cls, member)
    assert things
    assert [name for name, thing in things.items() if not is_documented(thing)] == []


@pytest.mark.parametrize("stub", stubs.STUBS, ids=lambda stub: stub.relative_to(SOURCE).as_posix())
def test_a_stub_has_the_docstrings_of_its_compiled_module(stub):
    stale = [node.name for node, doc in stubs.documented_in(stub) if (ast.get_docstring(node) or "").strip() != doc]
    assert stale == [], "run `make stubs`"
