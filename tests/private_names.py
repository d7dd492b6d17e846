"""Finds where a package uses private names of its libraries, or inspects the interpreter.

Such uses may break with any release of torch or CPython, so each package keeps them in one module.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

_PRIVATE = re.compile(r"_[A-Za-z]\w*")
_DOTTED_NAME = re.compile(r"[\w.]+")
# Documented API, which has an underscore only to stay clear of other names.
_PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_exit"}
# Frames, code objects, and reads of raw memory.
_INTERPRETER_ATTRIBUTE = re.compile(
    r"f_(back|code|globals|lasti|lineno|locals)|co_[a-z]+|(tb|gi|cr|ag)_frame|currentframe"
    r"|__basicsize__|from_address|PyDLL|pythonapi"
)
_INTERPRETER_MODULES = {"dis", "opcode"}


def private_uses(package: Path, *allowed: Path) -> list[str]:
    """Returns "file:line: name" for each use in the `package` folder, outside the `allowed` files.

    The paths in `allowed` may be relative to `package`.
    """
    trees = {path: ast.parse(path.read_text()) for path in sorted(package.rglob("*.py"))}
    own = set().union(*map(_defined, trees.values()))
    skipped = {package / path for path in allowed}
    return [
        f"{path.relative_to(package)}:{node.lineno}: {name}"
        for path, tree in trees.items()
        if path not in skipped
        for node, name in _uses(tree, own, set())
    ]


def _defined(scope: ast.AST) -> set[str]:
    """The attributes that the classes in `scope` define, in their bodies or on `self`."""
    names = set()
    for node in ast.walk(scope):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_self(node):
            names.add(node.attr)
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                names.add(member.name)
            elif isinstance(member, ast.Assign | ast.AnnAssign):
                names |= {n.id for n in ast.walk(member) if isinstance(n, ast.Name)}
    return names


def _is_self(attribute: ast.Attribute) -> bool:
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def _uses(node: ast.AST, in_package: set[str], in_class: set[str]) -> Iterator[tuple[ast.AST, str]]:
    children, names = list(ast.iter_child_nodes(node)), []
    match node:
        case ast.ClassDef():
            in_class = _defined(node)
        case ast.Attribute(attr=name):
            # `self` may inherit from a class in another file. Any other object counts as ours
            # only for the names of the class at hand, since torch has a `_buffers` too.
            is_own = name in (in_package if _is_self(node) else in_class)
            if _INTERPRETER_ATTRIBUTE.fullmatch(name) or (_is_private(name) and not is_own):
                names = [name]
        case ast.Import() | ast.ImportFrom():
            prefix = f"{node.module}." if getattr(node, "module", None) else ""
            imported = [prefix + alias.name for alias in node.names]
            names = [name for name in imported if _is_private_import(name)]
        case ast.Constant(value=str(text)) if _DOTTED_NAME.fullmatch(text) and _is_private(text):
            names = [text]
        case ast.JoinedStr():
            # In f"{name}_total" the underscore is in the middle of a word.
            children[1:] = [child for child in children[1:] if not _continues_a_word(child)]
    yield from ((node, name) for name in names)
    for child in children:
        yield from _uses(child, in_package, in_class)


def _is_private(dotted: str) -> bool:
    return any(_PRIVATE.fullmatch(part) and part not in _PUBLIC for part in dotted.split("."))


def _is_private_import(dotted: str) -> bool:
    parts = dotted.split(".")
    is_inspection = parts[0] in _INTERPRETER_MODULES or _INTERPRETER_ATTRIBUTE.fullmatch(parts[-1])
    return bool(is_inspection) or _is_private(dotted)


def _continues_a_word(part: ast.AST) -> bool:
    return isinstance(part, ast.Constant) and part.value.startswith("_")
