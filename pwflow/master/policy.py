"""Makes the scheduler's policy from the settings, for real runs and for `--simulate` alike."""

from __future__ import annotations

from pwflow.config.settings import Settings
from pwflow.scheduler.messages import Policy


def policy_of(settings: Settings, lookahead: bool = False) -> Policy:
    policy = Policy(settings.queue, settings.on_failure, settings.host_failures, settings.limit)
    policy = policy._replace(affinity=settings.affinity, steal=settings.steal, lookahead=lookahead)
    if not settings.speculate:
        return policy
    from pwflow.config.copy_table import policy_from_the_start

    return policy._replace(speculate=True, from_the_start=policy_from_the_start(settings.speculate))
