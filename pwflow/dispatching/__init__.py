"""The dispatcher: a master whose tasks are the ready recipes of one or more makes, nested ones too.

A make sends `environment` (for the jobs that follow), `submit` (a job), `withdraw` (all of its jobs), `written` (a
piece of output) and `done`. It is sent `output` and, once for each job, `ended`. It is a process of its own, so a long
`$(shell)` in a make holds up no heartbeat.
"""
