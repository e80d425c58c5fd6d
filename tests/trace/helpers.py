"""Small runs written by hand, for the cases that a simulation cannot make; and their words."""

from pipeviz.schedules.kinds import KINDS
from pipeviz.schedules.spelling import parse_action
from pipeviz.trace.events import Event
from pipeviz.trace.explanations import TaskExplainer, explain_gap
from pipeviz.trace.explanations.sentences import rank_names
from pipeviz.trace.run import Holding, Moment, Run, Stage
from pipeviz.trace.trace import Trace


def measured(*tasks, source="step", ranks=None, **fields):
    """A trace from (action, start, end[, thread[, details]]) tuples."""

    def event(text, start, end, thread=None, details=()):
        stage, kind, microbatch = parse_action(text)
        where = (KINDS[kind].name, KINDS[kind].phase, stage, microbatch)
        return Event(*where, start, end, thread=thread, details=dict(details))

    events = tuple(sorted((event(*task) for task in tasks), key=lambda event: event.start))
    ranks = ranks or range(1 + max(event.stage for event in events))
    microbatches = 1 + max(event.microbatch for event in events)
    stages = tuple(Stage(rank, "cpu") for rank in ranks)
    return Trace([Run(source, "custom", stages, microbatches, events=events, **fields)])


def holding(kind, stage, storage, size, since=None, until=None):
    """A holding whose moments are spelled "0F1 end"."""

    def moment(text):
        return text and Moment(parse_action(text.split()[0]), text.split()[1])

    return Holding(kind, stage, None, storage, size, f"t{storage}", moment(since), moment(until))


def spans(trace, axis="clock"):
    return [(str(task.action), task.start, task.end) for task in trace.tasks(axis)]


def task_words(trace, axis="clock"):
    """For each action: its headline, its reason and what it waited for."""
    tasks, summary = trace.tasks(axis), trace.summary(axis)
    explainer = TaskExplainer(trace.run, axis, tasks, summary.gaps)
    return {
        str(task.action): [
            sentence.text(summary.axis.unit)
            for sentence in (*explainer.explain(at), explainer.wait(at))
        ]
        for at, task in enumerate(tasks)
    }


def gap_words(trace, axis="clock"):
    """For the task after each gap, or its rank if there is none: a headline and a reason."""
    summary, names = trace.summary(axis), rank_names(trace.run)
    return {
        str(gap.next.action) if gap.next else gap.rank: [
            sentence.text(summary.axis.unit)
            for sentence in explain_gap(trace.run, gap, names[gap.rank])
        ]
        for gap in summary.gaps
    }
