"""Parses Python's standard library until the trees take argv[1] bytes, then says so and waits."""

import ast
import pathlib
import signal
import sys


def resident_bytes() -> int:
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096


trees: list[ast.Module] = []
goal = resident_bytes() + int(sys.argv[1])
library = pathlib.Path(ast.__file__).parent
for path in sorted(library.glob("*.py")) + sorted(library.glob("*/*.py")):
    if resident_bytes() >= goal:
        break
    try:
        trees.append(ast.parse(path.read_bytes()))
    except SyntaxError:
        pass  # The library's own tests include files that are wrong on purpose.
print("ready", flush=True)
signal.pause()
