"""The kit notices what is wrong, and does not call noise a result."""

import contextlib
import io
import json
import signal
import tempfile
import time
import unittest
from pathlib import Path

from kit.checks.matching import Score, score
from kit.checks.overhead import Loss, decode_rate
from kit.checks.timing import pair_up
from kit.report import Finding, Report
from kit.schedule import Check, Failed, Schedule, Section, Unavailable
from kit.shim import RECORD, Capture, Kind
from server.truth import SLOTS, Step, Times, Token


def true_step(number, kind="decode", tokens=2):
    at = 1000 * (number + 1)
    times = Times(launched_ns=at - 900, queued_ns=at - 800, seen_ns=at + 10, started_ns=0, ended_ns=0, ready_ns=at)
    return Step(kind, times, [Token(str(slot), number, at + 20) for slot in range(tokens)])


def reported(ready_ns, index, slots="01", confident=True):
    tokens = [{"trace_id": slot, "index": index, "confident": confident} for slot in slots]
    return {"ready_ns": ready_ns, "tokens": tokens}


TRUTH = [true_step(number) for number in range(3)]


class MatchingTest(unittest.TestCase):
    def test_true_steps_are_right_whatever_their_confidence(self):
        steps = [reported(990, 0), reported(2030, 1, confident=False), reported(3000, 2)]
        self.assertEqual(score("cupti", TRUTH, steps), Score(6, 6, 4, 4, 3, 3))

    def test_tokens_that_are_all_one_step_late_are_all_wrong(self):
        self.assertEqual(score("cupti", TRUTH, [reported(2000, 0), reported(3000, 1)]), Score(6, 0, 4, 0, 3, 2))

    def test_tokens_of_an_invented_step_and_tokens_with_no_step_are_wrong(self):
        self.assertEqual(score("wire", TRUTH, [reported(1020, 0, "0"), reported(1300, 0, "1")]).right, 1)


class TimingTest(unittest.TestCase):
    def test_work_goes_to_the_step_that_submitted_the_next_copy_in_whatever_order_records_come(self):
        records = [
            (Kind.COPY_TO_HOST, 4, 0),
            (Kind.GRAPH, 3, 0),
            (Kind.COPY_TO_HOST, 2, 0),
            (Kind.KERNEL, 1, 0),
            (Kind.SUBMITTED, 2, 50),
            (Kind.SUBMITTED, 4, 1150),
        ]
        data = b"".join(RECORD.pack(kind, correlation, 0, at, 0, 0) for kind, correlation, at in records)
        [pair] = pair_up(TRUTH, Capture([(0, data)]))
        self.assertEqual((pair.step, pair.copy.correlation, [it.correlation for it in pair.work]), (TRUTH[1], 4, [3]))


class OverheadTest(unittest.TestCase):
    def test_the_rate_leaves_out_prefills_and_partial_batches(self):
        steps = [true_step(0, "prefill", 1), true_step(5, tokens=SLOTS), true_step(6, tokens=SLOTS), true_step(9)]
        self.assertEqual(decode_rate(steps), SLOTS * 1e6)

    def test_the_interval_of_ten_rounds_is_from_the_second_to_the_ninth(self):
        loss = Loss.between([100] * 10, [100 - percent for percent in range(1, 11)])
        self.assertEqual([round(share, 3) for share in (loss.least, loss.median, loss.most)], [0.02, 0.055, 0.09])
        self.assertEqual([loss.against(target) for target in (0.01, 0.06, 0.1)], ["MISSED", "unclear", "met"])

    def test_five_rounds_or_unequal_controls_decide_nothing(self):
        self.assertEqual(Loss.between([100] * 6, [100] * 6).against(0.01), "met")
        self.assertEqual(Loss.between([100] * 5, [100] * 5).against(0.01), "unclear")
        self.assertEqual(Loss.between([100] * 6, [100] * 6, bias=0.02).against(0.01), "unclear")


class ScheduleTest(unittest.TestCase):
    def test_checks_that_hang_or_raise_leave_the_next_section_its_turn(self):
        def raises(error):
            def check(name):
                yield Finding("note", name, "found before the error")
                raise error

            return check

        hangs = [Check("hangs", lambda _: time.sleep(3600))] * 2
        errors = [Check("raises", raises(error)) for error in (KeyError("bug"), Failed("known"), Unavailable("here"))]
        last = Check("last", lambda name: [Finding("met", name, "")])
        sections = [Section("first", "", 1, hangs), Section("second", "", 1000, [*errors, last])]
        broke_off = []
        with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
            folder = Path(name)
            report = Report(folder)
            Schedule(report, folder / "log", broke_off.append).run(sections, 10_010)
            verdicts = [it["verdict"] for it in json.loads((folder / "report.json").read_text())["findings"]]
            self.assertFalse(report.conclude(0))
            self.assertIn("KeyError: 'bug'", (folder / "log").read_text())
        self.assertEqual(verdicts, ["FAILED", "FAILED", "note", "FAILED", "note", "FAILED", "note", "not run", "met"])
        self.assertEqual(broke_off, [True, True, True, False, False, False])
        self.assertEqual(signal.getitimer(signal.ITIMER_REAL), (0, 0))
