"""A worker's loop, run in the test's own process."""

from preheat.engine.loop import StepLoop


def run_until_idle(runner, scheduler, inbox):
    """The reports that it sent."""
    reports = []
    loop = StepLoop(scheduler, runner, inbox, reports.append)
    while loop.take_messages(wait_seconds=0) and (loop.turn() or scheduler.running or scheduler.queue.num_waiting):
        pass
    return reports


def events_in(reports, kind):
    return [event for report in reports for event in report.events if isinstance(event, kind)]
