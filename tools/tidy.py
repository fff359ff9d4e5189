"""Run clang-tidy on each of the project's C files once, with the flags that the build gives it.

usage: tidy.py BUILD_FOLDER CLANG_TIDY
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def one_command_per_file(build: Path) -> dict[Path, dict[str, str]]:
    """Kernels are compiled for several instruction sets; the vector code is the one to check."""
    chosen: dict[Path, dict[str, str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        entry["command"] = entry["command"].replace(" -fno-tree-loop-distribution", "")  # GCC's own
        path = (build / entry["file"]).resolve()
        generated = path.is_relative_to(build)
        if "-unity" in path.name:
            for part in re.findall(r"#include\s*[<\"](.*)[>\"]", path.read_text()):
                command = entry["command"].replace(f"-c {entry['file']}", f"-c {part}")
                chosen[Path(part).resolve()] = entry | {"file": part, "command": command}
        elif path.suffix == ".c" and not generated and "BUILD_AVX512" not in entry["command"]:
            chosen[path] = entry
    return chosen


def main(build: Path, clang_tidy: str) -> int:
    commands = one_command_per_file(build)
    database = build / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps(list(commands.values())))

    def passes(path: Path) -> bool:
        run = subprocess.run([clang_tidy, "-p", database, path], capture_output=True, text=True)
        if run.returncode:
            print(run.stdout or run.stderr)
        return not run.returncode

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, commands)).count(False)
    print(f"clang-tidy: {failures} of {len(commands)} files have findings")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2]))
