"""What the server knows of its own steps. The kit reads this too, so nothing here needs PyTorch.

Times are nanoseconds of CLOCK_MONOTONIC, as the agent's are.
"""

import json
from dataclasses import dataclass
from typing import Literal

Loop = Literal["eager", "graph", "overlapped"]
LOOPS: tuple[Loop, ...] = ("eager", "graph", "overlapped")

SLOTS = 8
CONTEXT = 512
# The server warms up with these, so that no measured prefill is the first of its shape.
PROMPT_LENGTHS = (16, 64, 256)


@dataclass(frozen=True)
class Token:
    trace_id: str
    index: int
    written_ns: int


@dataclass(frozen=True)
class Times:
    # On the host: before the step's first call, after its copy was submitted, and when the wait for it returned.
    launched_ns: int
    queued_ns: int
    seen_ns: int
    # On the device, by its own events: the ends of the forward pass, and when the result had reached the host.
    started_ns: int
    ended_ns: int
    ready_ns: int


@dataclass(frozen=True)
class Step:
    kind: Literal["prefill", "decode"]
    times: Times
    tokens: list[Token]

    @property
    def written_ns(self) -> int:
        return self.tokens[0].written_ns

    def to_line(self) -> str:
        return json.dumps({"kind": self.kind, "times": vars(self.times), "tokens": list(map(vars, self.tokens))}) + "\n"

    @classmethod
    def from_line(cls, line: str) -> "Step":
        fields = json.loads(line)
        return cls(fields["kind"], Times(**fields["times"]), [Token(**token) for token in fields["tokens"]])
