"""Runs the benchmarks, and prints Markdown tables. Use a quiet machine.

With no section, runs them all. `SECTION --help` lists a section's options.
"""

import argparse
import ast
import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent


def find_sections() -> dict[str, str]:
    """Name -> summary. A section is a module of benchmarks/ that can be run as a program."""
    sources = {path.stem: path.read_text("utf-8") for path in SCRIPTS.glob("benchmarks/*.py")}
    return {
        name: (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        for name, source in sorted(sources.items())
        if '\nif __name__ == "__main__":' in source
    }


def run_section(name: str, options: list[str]) -> int:
    """In a process of its own, since sections differ in their devices and measure compile time."""
    path = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", f"benchmarks.{name}", *options]
    return subprocess.run(command, env={**os.environ, "PYTHONPATH": path}).returncode


def main() -> int:
    sections = find_sections()
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {name:14}{text}" for name, text in sections.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("section", nargs="?", choices=sections)
    parser.add_argument("options", nargs=argparse.REMAINDER, help="passed to the section")
    args = parser.parse_args()
    chosen = [args.section] if args.section else sections
    failed = [name for name in chosen if run_section(name, args.options)]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
