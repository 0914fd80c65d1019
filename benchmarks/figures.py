"""The rows of the table, and the arithmetic behind them."""

import hashlib
import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    HEADINGS = ("Work", "Beside", "ebbstore", "Theirs", "Ratio", "Target", "Met")

    work: str
    beside: str
    ours: str
    theirs: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None

    def cells(self):
        met = {True: "yes", False: "no", None: ""}[self.met]
        return self.work, self.beside, self.ours, self.theirs, self.ratio, self.target, met


def percentile(samples, share):
    ordered = sorted(samples)
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))]


def median(samples):
    return percentile(samples, 0.5)


def spread(samples):
    return f"{median(samples) * 1e3:.2f} / {percentile(samples, 0.95) * 1e3:.2f} ms"


def faster(work, beside, ours, theirs, target=None, *, items=None):
    """Compares medians. With `items` done in each round, shows rates and not p50 / p95."""
    ratio = median(theirs) / median(ours)
    shown = [f"{items / median(t):,.0f}/s" if items else spread(t) for t in (ours, theirs)]
    goal = ("", None) if target is None else (f">= {target}", ratio >= target)
    return Row(work, beside, *shown, f"{ratio:.2f}x as fast", *goal)


def smaller(work, beside, ours, theirs, target=None):
    goal = ("", None) if target is None else (f"<= {target}", ours / theirs <= target)
    sizes = (f"{size / 2**20:.2f} MiB" for size in (ours, theirs))
    return Row(work, beside, *sizes, f"{ours / theirs:.3f} of it", *goal)


def bounded(work, value, unit, limit=None):
    goal = ("", None) if limit is None else (f"< {limit} {unit}", value < limit)
    return Row(work, "", f"{value:.1f} {unit}", "", "", *goal)


def digest(values):
    return hashlib.sha256(json.dumps(list(values)).encode()).hexdigest()
