"""Group the benchmarks' rows by targets.toml, for each verdict and for docs/figures.md."""

import re
import statistics
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs/figures.md"
START, END = "<!-- tools/dev bench writes from here -->\n", "<!-- to here -->\n"

Row = dict[str, Any]


def ratio(row: Row) -> float:
    """How many times faster, or smaller, shmbuf is."""
    kind = "seconds" if "seconds" in row else "amount"
    return float(row[f"against_{kind}"] / row[kind]) if row[kind] else float("inf")


def three_digits(number: float) -> str:
    return f"{float(f'{number:.3g}'):g}"


def own_figure(row: Row) -> tuple[float, str]:
    if "seconds" not in row:
        return row["amount"], f"{three_digits(row['amount'])} {row['unit']}"
    seconds = row["seconds"]
    scales = [(1, "s"), (1e-3, "ms"), (1e-6, "µs")]
    scale, unit = next((each for each in scales if seconds >= each[0]), (1e-9, "ns"))
    return seconds, f"{three_digits(seconds / scale)} {unit}"


def describe(row: Row) -> str:
    beside = (
        f"{ratio(row):8.2f} times as fast as {row['against']}"
        if "seconds" in row
        else f"  against {three_digits(row['against_amount'])} for {row['against']}"
    )
    return f"{row['case']:<56}{own_figure(row)[1]:>20}{beside}"


def span(low: str, high: str) -> str:
    number, _, unit = low.partition(" ")
    same_unit = unit == high.partition(" ")[2]
    return low if low == high else f"{number if same_unit else low} to {high}"


@dataclass
class Line:
    work: str
    cases: str
    against: str
    rows: list[Row]
    ratios: list[float]
    target: float | None
    cause: str

    @property
    def missed(self) -> bool:
        return self.target is not None and round(min(self.ratios), 2) < self.target

    @property
    def ratio_span(self) -> str:
        return span(*(three_digits(round(pick(self.ratios), 2)) for pick in (min, max)))

    def markdown(self) -> str:
        figures = sorted(map(own_figure, self.rows))
        ours = span(figures[0][1], figures[-1][1])
        return f"| {self.work} | {ours} | {self.against} | {self.ratio_span} |\n"

    def verdict(self) -> str:
        text = f"{self.cases}: {self.ratio_span} against {self.against}, target {self.target:g}"
        return f"MISSED  {text}. {self.cause}" if self.missed else f"met     {text}"


def line_for(goal: dict[str, Any], rows: list[Row]) -> Line | None:
    chosen = [
        row
        for row in rows
        if re.fullmatch(goal["cases"], row["case"])
        and goal.get("against", "") in row["against"]
        and ("amount" in row) == goal.get("amount", False)
    ]
    if not chosen:
        return None
    ratios = [ratio(row) for row in chosen]
    if goal.get("geometric_mean"):
        ratios = [statistics.geometric_mean(ratios)]
    against = goal.get("peer", chosen[0]["against"])
    return Line(
        goal.get("work", ""),
        goal["cases"],
        against,
        chosen,
        ratios,
        goal.get("target"),
        goal.get("cause", ""),
    )


def draw(bars: list[tuple[str, Line]]) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.3 * len(bars) + 0.8), layout="constrained")
    labels = [f"{label}, against {line.against}" for label, line in bars]
    worst = [min(line.ratios) for _, line in bars]
    drawn = axes.barh(labels, [each - 1 for each in worst], left=1, color="#2b6cb0")
    axes.bar_label(drawn, [f"{each:.1f}" for each in worst], padding=3)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.set_xlim(1, 1.4 * max(worst))
    axes.set_xlabel("times as fast, in the worst case of each line")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


def machine() -> str:
    cpus = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"Measured on {len(cpus)} CPUs of an {cpus[0]}.\n" if cpus else ""


def sections(rows: list[Row]) -> Iterator[tuple[str, list[tuple[dict[str, Any], Line]]]]:
    for title, goals in tomllib.loads((HERE / "targets.toml").read_text()).items():
        yield title, [(goal, line) for goal in goals if (line := line_for(goal, rows))]


def verdicts(rows: list[Row]) -> list[str]:
    return [line.verdict() for _, lines in sections(rows) for _, line in lines if line.target]


def rewrite_page(rows: list[Row]) -> None:
    text, bars = machine(), []
    for title, lines in sections(rows):
        if lines and title != "unpublished":
            text += f"\n### {title}\n\n| work | shmbuf | against | ratio |\n"
            text += "|---|---|---|---|\n" + "".join(line.markdown() for _, line in lines)
        bars += [(goal["chart"], line) for goal, line in lines if "chart" in goal]
    before, rest = PAGE.read_text().split(START)
    PAGE.write_text(f"{before}{START}\n{text}\n{END}{rest.split(END)[1]}")
    draw(bars)
