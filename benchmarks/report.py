"""The table and the chart."""

import re

import matplotlib.pyplot as plt

from benchmarks.measure import FLOOR, OURS

HEADER = "| What | Interface | reloader | Best peer | Floor | Ratio | Target | Met |\n|---|---|--:|--:|--:|--:|---|---|"
COLOURS = {"yes": "tab:blue", "**no**": "tab:orange", "": "tab:gray"}
TABLE = re.compile(r"^\| What .*\n(\|.*\n)*", flags=re.MULTILINE)


def amount(value, unit):
    if value is None:
        return ""
    if unit == "s":
        unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
        value *= scale
    return f"{value:.3g} {unit}" if value < 1000 else f"{value:,.0f} {unit}"


def verdict(row):
    if not row.has_target:
        return ""
    return "yes" if row.met else "**no**"


def line(row):
    if not row.has_target:
        target = ""
    elif row.at_most is not None:
        target = f"≤ {row.at_most} {row.unit}"
    elif row.batches is not None:
        target = f"peer + 20 µs for each of {row.batches:,}"
    else:
        by_floor = FLOOR in row.values and row.times == 2
        target = " or ".join([f"{row.times}x"] * bool(row.peer) + [f"floor + {row.over_floor:.0%}"] * by_floor)
    cells = [
        row.what,
        row.interface,
        amount(row.values[OURS], row.unit),
        row.peer and f"{amount(row.values[row.peer], row.unit)} ({row.peer})",
        amount(row.values.get(FLOOR), row.unit),
        row.peer and f"{row.ratio:,.{0 if row.ratio >= 100 else 2}f}x",
        target,
        verdict(row),
    ]
    return "| " + " | ".join(cell or "" for cell in cells) + " |"


def cells_of(table_line):
    """A line's cells by their column's name."""

    def split(text):
        return [cell.strip() for cell in text.strip("|").split("|")]

    return dict(zip(split(HEADER.splitlines()[0]), split(table_line)))


def with_group(lines, rows):
    """`lines` with one group's new `rows` in place of its old ones, or at the end if it had none.

    A group's old rows reach from the first to the last that has the name of a new one. So if you rename a group's
    first or last row, delete the old one from the table, or save all groups.
    """
    names = {row.what for row in rows}
    old = [number for number, text in enumerate(lines) if cells_of(text)["What"] in names]
    new_lines = [line(row) for row in rows]
    if not old:
        return lines + new_lines
    return lines[: old[0]] + new_lines + lines[old[-1] + 1 :]


def save(groups, docs, keep_other_rows):
    """Put each group's rows into the table in the folder `docs`, and draw the chart from that table."""
    page = docs / "benchmarks.md"
    text = page.read_text()
    table = TABLE.search(text)
    lines = table.group().splitlines()[2:] if keep_other_rows else []
    for rows in groups:
        lines = with_group(lines, rows)
    page.write_text(text[: table.start()] + "\n".join([HEADER, *lines, ""]) + text[table.end() :])
    chart(lines, docs / "benchmarks.png")


def chart(lines, path):
    rows = [cells for cells in map(cells_of, reversed(lines)) if cells["Ratio"]]
    ratios = [float(row["Ratio"].removesuffix("x").replace(",", "")) for row in rows]
    figure, axes = plt.subplots(figsize=(9, 0.24 * len(rows) + 1), layout="constrained")
    colours = [COLOURS[row["Met"]] for row in rows]
    axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.set_yticks(range(len(rows)), [row["What"].replace("`", "") for row in rows], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(2, color="black", linewidth=0.8, linestyle=":")
    axes.set(
        xscale="log", xlabel="Times as fast as the best peer (orange: target missed; grey: none)", ylim=(-1, len(rows))
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    figure.savefig(path, dpi=110)
