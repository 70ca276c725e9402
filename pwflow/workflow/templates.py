"""Each task's command as a `Template`, parsed once for all the tasks that share it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import CodeType

from pwflow.errors import PwflowError
from pwflow.workflow.commands.command import Template
from pwflow.workflow.commands.placeholders import OF_NODES
from pwflow.workflow.declaring.declaration import Declaration
from pwflow.workflow.declaring.rules import Rule
from pwflow.workflow.planning.task import Task


class Templates:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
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
                template.refuse_unfilled(key[1], lambda: self._names_near(task))
            except ValueError as error:
                raise PwflowError(str(error), task.place) from None
            if template.uses:  # any other is cheaper to make again than to keep
                self._by_text[key] = template
        if task.wildcards and not first:
            self._of_rules[task.declaration] = template
        return template

    def _names_near(self, task: Task) -> set[str]:
        """The names that the author of its command may have taken for placeholders."""
        declaration, params = task.declaration, task.declaration.properties.params
        return {
            *(name for rule in self._rules for name in rule.names),
            *(task.spans or ()),
            *(declaration.output_spans or ()),
            *(() if callable(params) else params or ()),
            *_variables_of(declaration.site.code),
        }


@cache
def _variables_of(code: CodeType) -> set[str]:
    """A command that names one of these has lost the `f` of its f-string."""
    import dis

    assigned = (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME")
    return {*assigned, *code.co_varnames, *code.co_cellvars, *code.co_freevars}
