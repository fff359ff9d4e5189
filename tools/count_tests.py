"""Meson counts test programs. This counts the cmocka tests inside them, and names those skipped.

usage: count_tests.py BUILD_FOLDER
"""

import json
import re
import sys
from pathlib import Path


def main(build: Path) -> None:
    passed = skipped = 0
    for line in (build / "meson-logs/testlog.json").read_text().splitlines():
        program = json.loads(line)
        passed += len(re.findall(r"^\[ +OK \]", program["stdout"], re.MULTILINE))
        for test in re.findall(r"^\[ +SKIPPED \] (\D.*)$", program["stdout"], re.MULTILINE):
            print(f"skipped: {program['name']}: {test}")
            skipped += 1
    print(f"cmocka: {passed} passed, {skipped} skipped")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
