"""Write the tables and the chart of docs/performance.md from the JSON files of race.py and levers.py.

python report.py RESULTS        # a folder with suite.json or the others named below; needs matplotlib
"""

import json
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
ENGINES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "ncnn": "ncnn", "stretto": "Stretto"}
SETTINGS = {"one_thread": "One thread", "batch8": "Batch 8", "avx2": "AVX2"}
Results = dict[str, dict[str, dict]]


def results_in(path: Path, tier: str = "fp32") -> Results:
    by_model: Results = defaultdict(dict)
    for row in json.loads(path.read_text()):
        if row["tier"] == tier:
            by_model[row["model"]][row["engine"]] = row
    return by_model


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def mean_speedup(results: Results) -> str:
    return f"**{statistics.geometric_mean(rows['stretto']['speedup'] for rows in results.values()):.2f}×**"


def race_table(results: Results) -> str:
    lines = [
        [
            model,
            *(f"{rows[engine]['ms']:.2f}" if engine in rows else "" for engine in ENGINES),
            f"{rows['stretto']['speedup']:.2f}×",
            f"{rows['stretto']['error']:.0e}",
        ]
        for model, rows in results.items()
    ]
    last = ["Geometric mean", *[""] * len(ENGINES), mean_speedup(results), ""]
    return table(["Model", *ENGINES.values(), "Speed-up", "Error"], [*lines, last])


def tier_table(path: Path, tier: str) -> str:
    """Under a tolerance. The fastest peer may be one of a wider tier."""
    results = results_in(path, tier)
    lines = [
        [
            model,
            f"{(own := rows['stretto'])['ms'] * own['speedup']:.2f}",
            f"{own['ms']:.2f}",
            f"{own['speedup']:.2f}×",
            *(f"{own[figure]:.1e}" for figure in ("tolerance", "error")),
        ]
        for model, rows in results.items()
    ]
    last = ["Geometric mean", "", "", mean_speedup(results), "", ""]
    return table(["Model", "Fastest peer", "Stretto", "Speed-up", "Tolerance", "Error"], [*lines, last])


def settings_table(folder: Path) -> str:
    columns = [results_in(folder / f"{setting}.json") for setting in SETTINGS]
    lines = [
        [model, *(f"{rows['stretto']['speedup']:.2f}× ({rows['stretto']['ms']:.1f} ms)" for rows in across)]
        for model, *across in zip(columns[0], *(column.values() for column in columns))
    ]
    return table(["Model", *SETTINGS.values()], [*lines, ["Geometric mean", *map(mean_speedup, columns)]])


def levers_table(path: Path) -> str:
    times = json.loads(path.read_text())
    first, *later = next(iter(times.values()))
    lines = [[model, *(f"{ms:.2f}" for ms in row.values())] for model, row in times.items()]
    return table(["Model", first, *(f"+ {lever}" for lever in later)], lines)


def tiers_in(path: Path) -> list[str]:
    return list(dict.fromkeys(row["tier"] for row in json.loads(path.read_text())))


def draw(path: Path) -> None:
    tiers = tiers_in(path)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stretto"})
    figure, panels = pyplot.subplots(1, len(tiers), figsize=(9, 3), sharex=True, sharey=True, layout="constrained")
    for axes, tier in zip(panels, tiers):
        results = results_in(path, tier)
        bars = axes.barh(list(results), [rows["stretto"]["speedup"] for rows in results.values()], color="#3b6ea5")
        axes.bar_label(bars, fmt="%.1f×", padding=3)
        axes.axvline(1, color="#d9822b")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"Tier {tier}")
        axes.margins(x=0.2)
    panels[0].invert_yaxis()
    figure.supxlabel("Speed as a multiple of the fastest peer's, on two threads", fontsize="medium")
    figure.savefig(DOCS / "speedup.svg", metadata={"Date": None})


def main(folder: Path) -> None:
    """Tables whose results are not in the folder stay as they are."""
    *races, tiers, levers = (folder / f"{name}.json" for name in ("suite", "others", "lengths", "tiers", "levers"))
    tables = {path.stem: race_table(results_in(path)) for path in [*races, tiers] if path.exists()}
    if tiers.exists():
        tables |= {tier: tier_table(tiers, tier) for tier in tiers_in(tiers)[1:]}
        draw(tiers)
    if all((folder / f"{setting}.json").exists() for setting in SETTINGS):
        tables["settings"] = settings_table(folder)
    if levers.exists():
        tables["levers"] = levers_table(levers)
    page = DOCS / "performance.md"
    marked = r"(<!-- ([\w-]+) -->\n)(.*?)(<!-- end -->)"
    page.write_text(re.sub(marked, lambda m: m[1] + tables.get(m[2], m[3]) + m[4], page.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
