"""A Workflowfile that several modules run, and what became of its software."""

ONE = 'file("out", run="tool > {output}", software="kit")'


def did(run):
    return [event["did"] for event in run.events("software")]
