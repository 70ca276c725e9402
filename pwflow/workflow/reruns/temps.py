"""Which temps are sure to be needed, before their readers have been judged."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from pwflow.workflow.planning.task import FILE, NAMED, Task


def sure_readers(tasks: Sequence[Task]) -> Iterator[Task]:
    """Of `tasks`, each after its inputs, those that will read theirs however these come out. The last come first.

    That is a named task; a file task with a missing output, unless it is a temp that no such reader needs; and a task
    that stands for others, for such a reader.
    """
    wanted: set[Task] = set()
    for task in reversed(tasks):
        if task.role is FILE:
            is_sure = (task in wanted or not task.is_temp) and not all(map(os.path.exists, task.makes))
        else:
            is_sure = task.role is NAMED or task in wanted
        if is_sure:
            wanted.update(task.deps)
            yield task
