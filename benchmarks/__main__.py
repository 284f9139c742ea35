"""Run a benchmark, as in `python -m benchmarks optiq cutest`. With no arguments, list them."""

import ast
import importlib
import sys
from pathlib import Path


def commands() -> dict[str, str]:
    """The summary of each, read without importing it."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("*/*.py")):
        module = ast.parse(path.read_text(encoding="utf-8"))
        if any(getattr(node, "name", None) == "main" for node in module.body):
            found[f"{path.parent.name} {path.stem}"] = ast.get_docstring(module).splitlines()[0]
    return found


if __name__ == "__main__":
    name = " ".join(sys.argv[1:3])
    if name not in commands():
        print(*(f"{command:24} {summary}" for command, summary in commands().items()), sep="\n")
        sys.exit(f"There is no benchmark {name!r}." if name else 0)
    del sys.argv[1:3]
    importlib.import_module(f"benchmarks.{name.replace(' ', '.')}").main()
