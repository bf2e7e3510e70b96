"""The docstrings of public compiled code, in its stubs. Run it to write them there."""

import ast
import importlib
import inspect
from pathlib import Path

import radixlib
from tests.support import public

ROOT = Path(radixlib.__file__).parents[1]
STUBS = sorted((ROOT / "radixlib").rglob("*.pyi"))


def public_definitions():
    """With the classes that they inherit from."""
    things = [thing for module in public.MODULES for thing in public.definitions_in(module).values()]
    return [base for thing in things for base in getattr(thing, "__mro__", [thing])]


def documented_in(stub):
    """Each public definition of the stub, with the docstring of the compiled object."""
    module = importlib.import_module(".".join(stub.relative_to(ROOT).with_suffix("").parts))
    offered, pairs = public_definitions(), []
    for node in ast.parse(stub.read_text("utf-8")).body:
        thing = getattr(module, getattr(node, "name", ""), None)
        if thing in offered:
            members = [member for member in node.body if isinstance(member, ast.FunctionDef) and member.name[0] != "_"]
            pairs += [(node, thing), *((member, getattr(thing, member.name)) for member in members)]
    return [(node, inspect.cleandoc(thing.__doc__).strip()) for node, thing in pairs if thing.__doc__]


def write_docstrings(stub):
    lines = stub.read_text("utf-8").splitlines()
    for node, doc in sorted(documented_in(stub), key=lambda pair: -pair[0].lineno):
        indent, first = " " * (node.col_offset + 4), node.body[0]
        doc = doc.replace("\\", "\\\\") + ("\n" if "\n" in doc else " " if doc.endswith('"') else "")
        quoted = [indent + line if line else "" for line in f'"""{doc}"""'.splitlines()]
        if isinstance(first, ast.Expr):  # the old docstring, or `...`
            before = lines[first.lineno - 1][: first.col_offset].rstrip()
            comment = lines[first.end_lineno - 1][first.end_col_offset :]
            lines[first.lineno - 1 : first.end_lineno] = [before + comment, *quoted] if before else quoted
        else:
            start = min(each.lineno for each in [first, *getattr(first, "decorator_list", [])]) - 1
            lines[start:start] = quoted
    stub.write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    for stub in STUBS:
        write_docstrings(stub)
