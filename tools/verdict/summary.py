"""Turns the results into the targets' figures, the verdict, and a summary that fits a screen."""

from collections import Counter
from typing import Any

import figures
from verdict.checks import TARGETS
from verdict.runner import Result

MOST_LISTED = 14


def judge_targets(results: list[Result], simulated: bool) -> list[dict[str, Any]]:
    """The simulated driver's times mean nothing, so they meet and miss no target."""
    rows = [row for result in results for row in result.figures]
    rows = [row | {"case": row["case"].removesuffix(" (simulated)")} for row in rows]
    judged = []
    for target in TARGETS:
        entry = {"work": target["work"], "target": target["target"], "status": "not measured"}
        if line := figures.line_for(target, rows):
            status = "simulated" if simulated else "missed" if line.missed else "met"
            entry |= {"status": status, "ratio": min(line.ratios), "against": line.against}
        judged.append(entry)
    return judged


def verdict(results: list[Result]) -> str:
    if any(result.status in ("failed", "timed out") for result in results):
        return "failed"
    return "incomplete" if any(result.is_bad for result in results) else "passed"


def counts(outcomes: list[str]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes).most_common())


def listed(lines: list[str], most: int = MOST_LISTED) -> list[str]:
    rest = [f"  and {len(lines) - most} more"] if len(lines) > most else []
    return [f"  {line[:160]}" for line in lines[:most]] + rest


def describe_stage(title: str, results: list[Result]) -> str:
    cases = [outcome for result in results for outcome in result.cases.values()]
    cases = ["cut short" if outcome == "run" else outcome for outcome in cases]
    text = f"{title}: {counts([result.status for result in results])}"
    return f"{text} (cases: {counts(cases)})" if cases else text


def describe_failure(result: Result) -> list[str]:
    cases = [case.rpartition("::")[2] for case in result.cases_that("failed", "run")]
    details = cases or result.last_lines[-2:]
    return [f"{result.name}: {result.status}, {result.reason}", *listed(details, 4)]


def describe_target(target: dict[str, Any]) -> str:
    text = f"{target['work']:<38}{target['status']:<13}"
    if target["status"] not in ("met", "missed"):
        return text.rstrip()
    return f"{text}{target['ratio']:6.2f} of {target['target']:<5g}against {target['against']}"


def summarize(results: list[Result], simulated: bool) -> str:
    findings = [finding for result in results for finding in result.findings]
    skips = [each.removeprefix("skipped: ") for each in findings if each.startswith("skipped: ")]
    skips += [f"{each.name}: {each.reason}" for each in results if each.status == "skipped"]
    bad = [each for each in results if each.is_bad]
    targets = judge_targets(results, simulated)
    measured = any(result.figures for result in results)
    sections = {
        "Findings": [each for each in dict.fromkeys(findings) if not each.startswith("skipped: ")],
        "Targets": [describe_target(each) for each in targets if measured],
        "Skipped": [f"{why} ({n})" if n > 1 else why for why, n in Counter(skips).items()],
        "Not run": [each.name for each in bad if each.status == "not run"],
    }
    lines = [line for name, own in sections.items() if own for line in [name, *listed(own)]]
    if failed := [each for each in bad if each.status != "not run"]:
        failures = [line for each in failed for line in describe_failure(each)]
        lines += ["Failed", *listed(failures, 40)]
    where = " on the simulated driver" if simulated else ""
    statuses = counts([target["status"] for target in targets])
    return "\n".join([*lines, f"Verdict{where}: {verdict(results)}. Targets: {statuses}."])
