"""Steps that only decode may share a report."""

import math

from preheat.engine.loop import StepLoop
from preheat.engine.messages import Token
from tests.support.simulation import Simulation


def test_only_tokens_in_the_middle_of_a_reply_wait_and_never_for_a_prompt():
    simulation = Simulation()
    reports = []
    simulation.loop = StepLoop(
        simulation.scheduler, simulation.runner, simulation.inbox, reports.append, report_seconds=math.inf
    )

    def tokens_in_reports(num_steps):
        reports.clear()
        for _ in range(num_steps):
            simulation.step()
        return [sum(isinstance(event, Token) for event in report.events) for report in reports]

    simulation.submit([1, 2, 3], max_tokens=8)
    assert tokens_in_reports(4) == [1]
    simulation.submit([2, 3, 4, 5], max_tokens=1)
    assert tokens_in_reports(1) == [3, 2]
    assert tokens_in_reports(3) == [3]
