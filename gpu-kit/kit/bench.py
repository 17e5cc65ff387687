"""What every check works with."""

from dataclasses import dataclass
from pathlib import Path

from kit.agent import Agent
from kit.servers import Fleet
from server.truth import Step


@dataclass(frozen=True)
class Bench:
    fleet: Fleet
    agent: Agent
    # These two folders are handed back as archives.
    recordings: Path
    logs: Path
    # Multiplies the length of every load.
    scale: float

    def keep_truth(self, name: str, steps: list[Step]) -> None:
        (self.recordings / f"{name}.truth.jsonl").write_text("".join(step.to_line() for step in steps))


def file_name(check: str) -> str:
    return "-".join(check.replace(",", "").split())
