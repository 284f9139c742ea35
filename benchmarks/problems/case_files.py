"""Read a MATPOWER case file.

A `.m` case is a program. Most only list tables, but many go on to convert their units or to switch
a line out. So this runs assignments and arithmetic, and refuses any other statement.
"""

import ast
import operator
import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

# What MATPOWER's idx_ functions return, in order.
_COLUMNS = {
    "idx_bus": [1, 2, 3, 4, *range(1, 18)],
    "idx_brch": [*range(1, 12), *range(14, 20), 12, 13, 20, 21],
    "idx_gen": [*range(1, 11), *range(22, 26), *range(11, 22)],
}
_CONSTANTS = {"pi": np.pi, "Inf": np.inf, "inf": np.inf, "NaN": np.nan, "nan": np.nan}
_FUNCTIONS = {name: getattr(np, name) for name in ("sqrt", "sin", "cos", "tan", "acos", "abs")}
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FIELDS = ("baseMVA", "bus", "gen", "branch", "dcline", "gencost")
_BLOCK_COMMENT = re.compile(r"^[ \t]*%\{[ \t]*$.*?^[ \t]*%\}[ \t]*$", re.MULTILINE | re.DOTALL)
_TOKEN = re.compile(r"""'[^'\n]*'|"[^"\n]*"|[%#].*|\.\.\..*\n|[^][(){};,\n'"%#.]+|.|\n""")


def read(path: Path) -> dict[str, Any]:
    """The fields of a MATPOWER `.m` or `.mat` file, or of a PYPOWER `.py` file, which is run."""
    suffix = path.suffix.lower()
    if suffix == ".py":
        return runpy.run_path(str(path))[path.stem]()
    if suffix == ".mat":
        saved = scipy.io.loadmat(path, simplify_cells=True)
        return saved.get("mpc", saved.get("ppc", saved))
    if suffix != ".m":
        raise ValueError(f"{path} is not a .m, .mat or .py case file.")

    names, struct, skipping = dict[str, Any](_CONSTANTS), "mpc", 0
    for line, statement in _statements(path.read_text("utf-8-sig", errors="replace")):
        word = re.match(r"\w*", statement)[0]
        try:
            if skipping:
                skipping += (word in ("if", "for", "while", "switch", "try")) - (word == "end")
                if skipping == 1 and word in ("else", "elseif"):
                    raise ValueError("else is not supported")
            elif word == "function":
                struct = re.match(r"function\W*(\w*)", statement)[1]
            elif word == "if":
                skipping = int(not _evaluate(statement[2:], names))
            elif statement == "return":
                break
            elif statement == "define_constants":
                names |= _defined_constants()
            elif statement not in ("end", "endfunction"):
                _assign(statement, struct, names)
        except (ValueError, SyntaxError, TypeError, LookupError, ArithmeticError) as error:
            raise ValueError(
                f"{path}, line {line}: cannot read `{' '.join(statement.split())[:60]}`: {error}. "
                "Correct it, or load the case in MATPOWER and write it again with savecase."
            ) from None
    return {field: names[f"{struct}.{field}"] for field in _FIELDS if f"{struct}.{field}" in names}


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each statement with its line number, less comments and continuations."""
    text = _BLOCK_COMMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    parts, depth, line, first = [], 0, 1, 1
    for token in _TOKEN.findall(text):
        line += token.endswith("\n")
        depth += (token in "[({") - (token in "])}")
        if token in ";,\n" and depth == 0:
            if statement := "".join(parts).strip():
                yield first, statement
            parts, first = [], line
        elif token[0] not in "%#":
            parts.append(" " if token.startswith("...") else token)
    if statement := "".join(parts).strip():
        yield first, statement


def _defined_constants() -> dict[str, int]:
    from pypower import idx_brch, idx_bus, idx_gen

    columns = vars(idx_bus) | vars(idx_gen) | vars(idx_brch)
    kinds = ("PQ", "PV", "REF", "NONE")
    return {name: at + (name not in kinds) for name, at in columns.items() if name.isupper()}


def _assign(statement: str, struct: str, names: dict[str, Any]) -> None:
    match = re.fullmatch(r"(\[[\w\s,]*\]|[\w.]+)\s*(\([^=]*\))?\s*=\s*(.*)", statement, re.DOTALL)
    if match is None:
        raise ValueError("it is not an assignment")
    target, index, source = match.groups()
    if source in _COLUMNS:
        names.update(zip(re.findall(r"\w+", target), _COLUMNS[source], strict=False))
    elif target.startswith(f"{struct}.") and target.split(".")[1] not in _FIELDS:
        return  # Costs, names and the like do not change the power flow.
    elif target == struct or target.startswith("["):
        raise ValueError("it calls a function")
    elif index is None:
        names[target] = np.copy(_evaluate(source, names))
    else:
        place = _place(_parse(f"at{index}").args, names[target], names)
        names[target][place] = _evaluate(source, names)


def _evaluate(source: str, names: dict[str, Any]) -> Any:
    if match := re.fullmatch(r"\[([^][]*)\]", source):
        return _table(match[1], names)
    return _value(_parse(source), names)


def _table(text: str, names: dict[str, Any]) -> np.ndarray:
    def number(word: str) -> float:
        try:
            return float(word)
        except ValueError:
            return float(_evaluate(word, names))

    rows = [row for line in re.split(r"[;\n]", text) if (row := line.replace(",", " ").split())]
    for count, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise ValueError(f"row {count} has {len(row)} entries, but row 1 has {len(rows[0])}")
    return np.array([[number(word) for word in row] for row in rows], ndmin=2)


def _parse(source: str) -> Any:
    """As Python, with lists as text and None for a colon."""
    source = re.sub(r"\[([^][]*)\]", lambda match: repr(match[1]), source)
    source = re.sub(r"(?<=[(,])\s*:\s*(?=[,)])", "None", source.replace("^", "**"))
    return ast.parse(source.strip(), mode="eval").body


def _value(node: Any, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(str(text)):
            return _table(text, names)
        case ast.Constant(int(number) | float(number)):
            return np.float64(number)
        case ast.Name() | ast.Attribute() if ast.unparse(node) in names:
            return names[ast.unparse(node)]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand, names))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            left, right = _value(left, names), _value(right, names)
            arrays = np.size(left) > 1, np.size(right) > 1
            if {ast.Mult: all(arrays), ast.Div: arrays[1], ast.Pow: any(arrays)}.get(type(op)):
                raise ValueError("matrix algebra is not supported")
            return _OPERATORS[type(op)](left, right)
        case ast.Call(function, arguments) if ast.unparse(function) in names:
            table = names[ast.unparse(function)]
            return table[_place(arguments, table, names)]
        case ast.Call(ast.Name(name), [argument]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_value(argument, names))
    raise ValueError(f"{ast.unparse(node)[:40]} is not known")


def _place(arguments: list[Any], table: np.ndarray, names: dict[str, Any]) -> tuple:
    """NumPy's index for MATLAB's `(rows, columns)`."""
    if len(arguments) != 2:
        raise ValueError("an index needs a row and a column")
    axes = []
    for node, size in zip(arguments, table.shape, strict=True):
        every = np.arange(1, size + 1)
        axis = every if ast.unparse(node) == "None" else np.ravel(_value(node, names))
        if not np.isin(axis, every).all():
            raise ValueError("an index is outside the table")
        axes.append(axis.astype(int) - 1)
    return np.ix_(*axes)
