"""Run the C and the Python benchmarks, and list the worst cases and each target's verdict.

usage: run_all.py BUILD_FOLDER [PATTERN]

The rows are kept in BUILD_FOLDER/figures.jsonl. Without a pattern, docs/figures.md is rewritten.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import figures

HERE = Path(__file__).resolve().parent


def run(command: list[str | Path], env: dict[str, str], rows: list[figures.Row]) -> bool:
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            rows.append(json.loads(line))
            print(figures.describe(rows[-1]), flush=True)
    return not process.returncode


def main(build: Path, pattern: str = "") -> int:
    env = os.environ | {
        "PATH": f"{build / 'tools'}:{os.environ['PATH']}",
        "PYTHONPATH": f"{build / 'python'}:{HERE}",
    }
    programs: list[list[str | Path]] = [[build / "tools/bench/shmbuf-bench"]]
    programs += [[sys.executable, script] for script in sorted(HERE.glob("*/bench_*.py"))]
    rows: list[figures.Row] = []
    failed = [str(p[-1]) for p in programs if not run([*p, pattern, "--json"], env, rows)]
    (build / "figures.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    print("\nThe worst cases:")
    for row in sorted((row for row in rows if "seconds" in row), key=figures.ratio)[:20]:
        print(figures.describe(row))
    print("\nThe targets:", *figures.verdicts(rows), sep="\n")
    if failed:
        sys.exit(f"these failed: {', '.join(failed)}")
    if not pattern:
        figures.rewrite_page(rows)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), *sys.argv[2:]))
