"""How long a call waits for others to share its batch: only while experience says that they may come."""

from dataclasses import dataclass

# A shorter wait gains less than it idles, since calls gather by themselves while a worker is busy.
_WORTH_WAITING = 0.002
_FIRST_HOPE = 0.1
_INSTANT = 0.00015  # seconds; joining such calls takes longer than running them


@dataclass(slots=True)
class Company:
    """Of one operator or graph."""

    size: int
    wait: float
    count: int = 1  # of the calls that came together last time
    hope: float = _FIRST_HOPE  # seconds to wait for one more than that
    is_instant: bool = False

    def patience(self, present: int, waited: float) -> float:
        """How much longer so many calls should wait."""
        if present >= self.size or self.wait <= _WORTH_WAITING:
            return 0
        hope = self.hope if self.hope > _WORTH_WAITING else 0
        return min(self.wait - waited, self.wait if present < self.count else hope)

    def note(self, together: int, waiting: int, seconds: float) -> None:
        """Some calls have run, and others have come meanwhile."""
        self.hope = _FIRST_HOPE if together + waiting > self.count else self.hope / 3
        self.count = together + waiting
        if together == 1:
            self.is_instant = seconds < _INSTANT
