"""Each task's command as a `Template`, parsed once for all the tasks that share it."""

from __future__ import annotations

from pwflow.errors import PwflowError
from pwflow.workflow.commands.command import Template
from pwflow.workflow.commands.placeholders import OF_NODES
from pwflow.workflow.declaring.declaration import Declaration
from pwflow.workflow.planning.task import Task


class Templates:
    def __init__(self) -> None:
        self._by_text: dict[tuple[object, tuple[str, ...]], Template] = {}
        self._of_rules: dict[Declaration, Template] = {}

    def of(self, task: Task, first: bool = False) -> Template:
        """With `first`, of the command that a multi-node task has for its first host."""
        if not first and (template := self._of_rules.get(task.declaration)):
            return template
        key = task.declaration.run, tuple(task.wildcards or ())
        if (properties := task.declaration.properties).nodes:
            key = properties.first["run"] if first and properties.first else key[0], key[1] + OF_NODES
        template = self._by_text.get(key)
        if template is None:
            try:
                template = Template(str(key[0]), key[1])
            except ValueError as error:
                raise PwflowError(str(error), task.place) from None
            if template.uses:  # any other is cheaper to make again than to keep
                self._by_text[key] = template
        if task.wildcards and not first:
            self._of_rules[task.declaration] = template
        return template
