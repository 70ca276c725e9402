"""The `env` values that a workflow declares, which are kept out of all that is stored of a run."""

from __future__ import annotations

from operator import attrgetter

from pwflow.frontends.workflowfile.planning.plan import Plan


def secrets_of(plan: Plan) -> list[tuple[str, str]]:
    from pwflow.state.runlog import lasting_secrets

    all_properties = set(map(attrgetter("declaration.properties"), plan.tasks))
    return sorted(lasting_secrets(properties.env for properties in all_properties if properties.env))
