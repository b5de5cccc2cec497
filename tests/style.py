"""The rules for source code that ruff lacks. `python tests/style.py PATH...` lists what breaks them."""

import ast
import re
import sys
from pathlib import Path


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


def _docstring_problems(scope):
    for node in scope.body:
        if isinstance(node, ast.FunctionDef) and (node.name == "__call__" or not node.name.startswith("_")):
            yield from ((node, problem) for problem in _function_problems(node, ast.get_docstring(node)))
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            docstring = ast.get_docstring(node)
            constructors = [member for member in node.body if getattr(member, "name", "") == "__init__"]
            if not docstring:
                yield node, "has no docstring"
            elif constructors and _described(docstring) != _parameters(constructors[0]):
                yield node, f"must describe {_parameters(constructors[0])} under Args"
            yield from _docstring_problems(node)


def problems(path):
    """Lists missing or outdated docstrings, and statements that assign several values at once."""
    module = ast.parse(path.read_text())
    found = [f"{path}:{node.lineno}: {node.name} {problem}" for node, problem in _docstring_problems(module)]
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
