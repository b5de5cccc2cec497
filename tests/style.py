"""The rules for source code that ruff lacks. `python tests/style.py PATH...` lists what breaks them."""

import ast
import functools
import importlib
import inspect
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@functools.cache
def public_names():
    """The file and the qualified name of each function, class and method that docs/api.toml lists."""
    found = set()
    for package, names in tomllib.loads((ROOT / "docs" / "api.toml").read_text()).items():
        for name, members in names.items():
            value = getattr(importlib.import_module(package), name)
            owners = [(base, member) for member in members for base in value.__mro__ if member in vars(base)]
            places = [(value, name)] * callable(value) + [
                (base, f"{base.__name__}.{member}") for base, member in owners
            ]
            found |= {(Path(inspect.getfile(sys.modules[owner.__module__])).resolve(), full) for owner, full in places}
    return found


def is_public(path, name):
    return (path.resolve(), name) in public_names()


def _own_nodes(function):
    """The nodes of a function's body, without those of the functions and classes inside it."""
    waiting = list(function.body)
    while waiting:
        node = waiting.pop()
        if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            yield node
            waiting.extend(ast.iter_child_nodes(node))


def _parameters(function):
    signature = function.args
    every = [*signature.posonlyargs, *signature.args, signature.vararg, *signature.kwonlyargs, signature.kwarg]
    return [parameter.arg for parameter in every if parameter and parameter.arg not in ("self", "cls")]


def _described(docstring):
    section = re.search(r"^Args:\n((?:(?: +.*)?\n?)*)", docstring, re.MULTILINE)
    return re.findall(r"^    \*{0,2}(\w+):", section[1], re.MULTILINE) if section else []


def _function_problems(function, docstring):
    decorators = {ast.unparse(decorator).rpartition(".")[2] for decorator in function.decorator_list}
    if "override" in decorators:
        return
    if not docstring:
        yield "has no docstring"
        return
    if _described(docstring) != _parameters(function):
        yield f"must describe {_parameters(function)} under Args, not {_described(docstring)}"
    gives_value = function.returns is not None and ast.unparse(function.returns) not in ("None", "NoReturn")
    needs_no_section = decorators & {"property", "cached_property", "contextmanager"}
    if gives_value and not needs_no_section and not re.search(r"^(Returns|Yields):$", docstring, re.MULTILINE):
        yield "needs Returns or Yields"
    if any(isinstance(node, ast.Raise) for node in _own_nodes(function)) and "\nRaises:\n" not in docstring:
        yield "needs Raises"


def _class_problems(node, docstring):
    constructors = [member for member in node.body if getattr(member, "name", "") == "__init__"]
    if not docstring:
        yield "has no docstring"
    elif constructors and _described(docstring) != _parameters(constructors[0]):
        yield f"must describe {_parameters(constructors[0])} under Args"


def _docstring_problems(scope, is_listed, prefix=""):
    for node in scope.body:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            continue
        docstring = ast.get_docstring(node)
        if is_listed(prefix + node.name):
            check = _class_problems if isinstance(node, ast.ClassDef) else _function_problems
            yield from ((node, problem) for problem in check(node, docstring))
        elif re.search(r"^(Args|Returns|Yields|Raises):$", docstring or "", re.MULTILINE):
            yield node, "is not public, and needs only a sentence"
        if isinstance(node, ast.ClassDef):
            yield from _docstring_problems(node, is_listed, f"{node.name}.")


def problems(path, is_public=is_public):
    """Lists missing, outdated or needless docstrings, and statements that assign several values at once."""
    module = ast.parse(path.read_text())
    of_docstrings = _docstring_problems(module, functools.partial(is_public, path))
    found = [f"{path}:{node.lineno}: {node.name} {problem}" for node, problem in of_docstrings]
    if not ast.get_docstring(module):
        found.append(f"{path}:1: the module has no docstring")
    for node in ast.walk(module):
        if (
            isinstance(node, ast.Assign)
            and isinstance(node.targets[0], ast.Tuple)
            and isinstance(node.value, ast.Tuple)
        ):
            found.append(f"{path}:{node.lineno}: give each value its own assignment")
    return found


if __name__ == "__main__":
    for root in map(Path, sys.argv[1:]):
        for file in sorted(root.rglob("*.py")) if root.is_dir() else [root]:
            if "tests" not in file.parts:
                sys.stdout.writelines(f"{problem}\n" for problem in problems(file))
