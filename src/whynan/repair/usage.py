"""What an expression does, whether it is spelled as a method, a function or an operator."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any, final

from whynan.repair.source import SourceFile

FUNCTIONAL = "torch.nn.functional"
OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
SYNONYMS = {
    "arccos": "acos",
    "arccosh": "acosh",
    "arcsin": "asin",
    "arctan2": "atan2",
    "arctanh": "atanh",
    "clip": "clamp",
    "divide": "div",
    "expit": "sigmoid",
    "multiply": "mul",
    "subtract": "sub",
    "true_divide": "div",
    "vector_norm": "norm",
}
KEYWORD_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "ord": "p"}


@final
@dataclass(frozen=True)
class Usage:
    """An op and its arguments. A method's receiver comes first, and an in-place op has its plain name."""

    name: str
    operands: tuple[ast.expr, ...]
    keywords: dict[str, ast.expr] = field(default_factory=dict)
    in_place: bool = False

    def argument(self, position: int, *names: str) -> ast.expr | None:
        if position < len(self.operands):
            return self.operands[position]
        return next((self.keywords[name] for name in names if name in self.keywords), None)

    @property
    def subject(self) -> ast.expr | None:
        return self.argument(0, "input", "x", "A")


def usage(file: SourceFile, node: ast.AST | None) -> Usage | None:
    """None for what is not an op, such as a name, or a function from another library."""
    match node:
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return Usage(OPERATORS[type(op)], (left, right))
        case ast.AugAssign(target, op, value) if type(op) in OPERATORS:
            return Usage(OPERATORS[type(op)], (target, value), in_place=True)
        case ast.UnaryOp(ast.USub(), operand):
            return Usage("neg", (operand,))
        case ast.Call() if is_explicit(node):
            return _call(file, node)
    return None


def is_explicit(call: ast.Call) -> bool:
    """Whether every argument is written out, with no `*` or `**`."""
    return not any(isinstance(each, ast.Starred) for each in call.args) and all(k.arg for k in call.keywords)


def _call(file: SourceFile, call: ast.Call) -> Usage | None:
    operands = tuple(call.args)
    if path := imported(file, call.func):
        if path.partition(".")[0] != "torch":
            return None
        name = path.rpartition(".")[2]
    elif isinstance(call.func, ast.Attribute):
        name = call.func.attr
        if not (isinstance(call.func.value, ast.Name) and call.func.value.id == "self"):  # else a submodule
            operands = (call.func.value, *operands)
    else:
        return None
    plain = name.removesuffix("_")
    keywords = {KEYWORD_SYNONYMS.get(k.arg, k.arg): k.value for k in call.keywords if k.arg}
    if plain == "square":
        return Usage("pow", (*operands, ast.Constant(2)), keywords, in_place=plain != name)
    return Usage(SYNONYMS.get(plain, plain), operands, keywords, in_place=plain != name)


def imported(file: SourceFile, node: ast.AST) -> str | None:
    """The full name of `F.softmax` and the like, if it starts with something imported."""
    if isinstance(node, ast.Attribute):
        owner = imported(file, node.value)
        return owner and f"{owner}.{node.attr}"
    return _imports(file, node).get(node.id) if isinstance(node, ast.Name) else None


def module_spelling(file: SourceFile, node: ast.AST, module: str) -> str | None:
    """The shortest way to write a module with the imports that `node` can see."""
    spellings = [
        name + module.removeprefix(path)
        for name, path in _imports(file, node).items()
        if f"{module}.".startswith(f"{path}.")
    ]
    return min(spellings, key=len, default=None)


def _imports(file: SourceFile, node: ast.AST) -> dict[str, str]:
    # A notebook cell uses the imports of earlier cells.
    names = {} if file.imports else {"torch": "torch", "nn": "torch.nn", "F": FUNCTIONAL}
    names = {name: path for name, path in names.items() if name in file.names}
    visible = set(file.ancestors(node))
    for statement, scope in file.imports.items():
        if scope not in visible:
            continue
        for alias in statement.names:
            if isinstance(statement, ast.ImportFrom):
                names[alias.asname or alias.name] = f"{'.' * statement.level}{statement.module}.{alias.name}"
            else:
                root = alias.name.partition(".")[0]
                names[alias.asname or root] = alias.name if alias.asname else root
    return names


def literal(node: ast.AST | None) -> Any:
    """The value of a literal such as -1 or (0, 2), and None for anything that would have to be run."""
    try:
        return ast.literal_eval(node) if isinstance(node, ast.expr) else None
    except (ValueError, TypeError):
        return None


def calls_named(file: SourceFile, *names: str, within: ast.AST | None = None) -> list[ast.Call]:
    """The calls of one of torch's functions, methods or classes, in source order."""
    calls = [node for node in ast.walk(within or file.tree) if isinstance(node, ast.Call)]
    return sorted((c for c in calls if (use := usage(file, c)) and use.name in names), key=file.span)
