"""The rows of the tables, and the arithmetic behind them."""

import hashlib
import json
from dataclasses import dataclass, replace

LINK = 0.005  # seconds for a round trip to a server in another zone
NEAR_LINK = 0.002  # and to one nearby


@dataclass(frozen=True)
class Row:
    HEADINGS = ("Work", "Beside", "ebbstore", "Theirs", "Ratio", "Target", "Met", "With 1 ms syncs")

    work: str
    beside: str
    ours: str
    theirs: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None
    slow: str = ""

    def with_slow_syncs(self, ours, theirs, target=None):
        ratio = median(theirs) / median(ours)
        goal = "" if target is None else f" (>= {target}: {'yes' if ratio >= target else 'no'})"
        return replace(self, slow=f"{ratio:.2f}x{goal}")

    def cells(self):
        met = {True: "yes", False: "no", None: ""}[self.met]
        figures = self.ours, self.theirs, self.ratio
        return self.work, self.beside, *figures, self.target, met, self.slow


@dataclass(frozen=True)
class Growth:
    """A row of the sweep. Each pair is at the usual size and at ten times that."""

    HEADINGS = ("Through", "Work", "Size", "SQLite", "Growth", "Round trips", "Over 5 ms", "Watch")

    through: str
    work: str
    unit: str
    sizes: tuple[int, int]
    seconds: tuple[float, float]
    trips: tuple[int, int]

    @property
    def growth(self):
        return self.seconds[1] / self.seconds[0]

    def warnings(self):
        """The margins allow for noise, and for the round trips that open a connection."""
        found = {
            "worse than linear": self.growth > 15,
            "grows with the rest": self.unit.endswith("beside it") and self.growth > 3,
            "round trips grow": self.trips[1] > self.trips[0] + 5,
        }
        return [warning for warning, holds in found.items() if holds]

    def rank(self):
        """Rows with a warning come first, the slowest at the top. The rest keep their order."""
        return -(self.seconds[1] + LINK * self.trips[1]) if self.warnings() else 0

    def cells(self):
        def both(pair, scale=1, digits=0):
            return " / ".join(f"{each * scale:,.{digits}f}" for each in pair)

        return (
            self.through,
            self.work,
            f"{both(self.sizes)} {self.unit}",
            f"{both(self.seconds, 1e3, 1)} ms",
            f"{self.growth:.1f}x",
            both(self.trips),
            f"{both(self.trips, LINK * 1e3)} ms",
            ", ".join(self.warnings()),
        )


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


def no_slower(work, beside, ours, base, limit):
    ratio = median(ours) / median(base)
    shown = spread(ours), spread(base), f"{ratio:.2f}x the time"
    return Row(work, beside, *shown, f"<= {limit}", ratio <= limit)


def best(times, peer):
    """The name and the times of the quickest of a peer's settings."""
    name = min((name for name in times if name.startswith(peer)), key=lambda n: median(times[n]))
    return name, times[name]


def smaller(work, beside, ours, theirs, target=None):
    goal = ("", None) if target is None else (f"<= {target}", ours / theirs <= target)
    sizes = (f"{size / 2**20:.2f} MiB" for size in (ours, theirs))
    return Row(work, beside, *sizes, f"{ours / theirs:.3f} of it", *goal)


def bounded(work, value, unit, limit=None):
    goal = ("", None) if limit is None else (f"< {limit} {unit}", value < limit)
    return Row(work, "", f"{value:.1f} {unit}", "", "", *goal)


def digest(values):
    return hashlib.sha256(json.dumps(list(values)).encode()).hexdigest()
