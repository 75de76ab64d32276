"""Markdown tables that are printed a row at a time."""

import textwrap
from statistics import geometric_mean

from .. import report


class Table:
    """After the name and our time, a subclass has `columns`, of which `ratios` get a mean."""

    columns: tuple[str, ...]
    ratios: tuple[str, ...]

    def __init__(self, title):
        self.title, self._rows, self._notes = title, [], []

    def cells(self, times):
        """By column. Those that a case lacks stay blank."""
        raise NotImplementedError

    def open(self):
        print(f"\n### {self.title}\n")
        _print_row("Case", "µs", *self.columns)
        _print_row("---", "--:", *("---" if name == "over" else "--:" for name in self.columns))

    def add(self, name, outcome):
        if outcome.error:
            _print_row(name, f"FAILED: {outcome.error}", *[""] * len(self.columns))
        else:
            row = self.cells(outcome.times)
            self._rows.append(row)
            row = row | {column: f"{row[column]:.2f}" for column in self.ratios if column in row}
            cells = (row.get(column, "") for column in self.columns)
            _print_row(name, _microseconds(outcome.times["ndlayout"]), *cells)
        if outcome.explanation:
            print(textwrap.indent(outcome.explanation, "    "), flush=True)
        for peer, error in outcome.dropped_peers.items():
            self._notes.append(f"{peer} is left out of {name}: {error}")

    def close(self):
        _print_row("**Geometric mean**", "", *map(self._mean, self.columns))
        for note in self._notes:
            print(f"\n{note}", flush=True)

    def _mean(self, column):
        values = [row[column] for row in self._rows if column in row]
        return f"**{geometric_mean(values):.2f}**" if values and column in self.ratios else ""


class LimitTable(Table):
    """Our time over a copy's, and the fastest peer's over ours."""

    columns, ratios = ("limit", "lead", "over"), ("limit", "lead")

    def cells(self, times):
        cells = {"limit": report.limit(times)}
        if times.keys() - {"ndlayout", "copy"}:
            cells |= {"lead": report.lead(times), "over": report.fastest_peer(times)}
        return cells


class RatioTable(Table):
    """One peer's time, and ours over it."""

    def __init__(self, title, peer):
        super().__init__(title)
        self._peer = peer
        self.columns = f"{peer}: µs", f"ours / {peer}"
        self.ratios = self.columns[1:]

    def cells(self, times):
        if self._peer not in times:
            return {}
        theirs = times[self._peer]
        return dict(zip(self.columns, (_microseconds(theirs), times["ndlayout"] / theirs)))


def _microseconds(seconds):
    return f"{seconds * 1e6:.1f}"


def _print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
