"""Findings, shown as they come and kept on disk, so that a run that is cut short still leaves what it found."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

Verdict = Literal["met", "MISSED", "unclear", "FAILED", "not run", "note"]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    name: str
    text: str
    target: str | None = None
    figures: dict[str, object] = field(default_factory=dict)


def met_if(condition: bool) -> Verdict:
    return "met" if condition else "MISSED"


class Report:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lines: list[str] = []
        self._findings: list[tuple[str, Finding]] = []
        self._section = ""

    def begin(self, section: str, heading: str) -> None:
        self._section = section
        self._say(f"\n{section}: {heading}")

    def add(self, finding: Finding) -> None:
        self._findings.append((self._section, finding))
        target = f"  [target: {finding.target}]" if finding.target else ""
        self._say(f"  {finding.verdict:<8}{finding.name:<25} {finding.text}{target}")

    def conclude(self, seconds: float) -> bool:
        """Whether nothing missed its target or failed."""
        counts = Counter(finding.verdict for _, finding in self._findings if finding.verdict != "note")
        self._say(f"\n{', '.join(f'{count} {verdict}' for verdict, count in counts.items())}, in {seconds:.0f} s")
        return not (counts["MISSED"] or counts["FAILED"])

    def _say(self, line: str) -> None:
        print(line, flush=True)
        self._lines.append(line)
        (self._folder / "report.txt").write_text("\n".join(self._lines).lstrip() + "\n")
        findings = [{"section": section, **asdict(finding)} for section, finding in self._findings]
        (self._folder / "report.json").write_text(json.dumps({"schema": 1, "findings": findings}, indent=1) + "\n")
