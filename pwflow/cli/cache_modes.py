"""`--cache-trim`, which needs no workflow."""

from __future__ import annotations

from pwflow.cli.arguments import UserRequest
from pwflow.cli.output import say
from pwflow.config.settings import Settings
from pwflow.config.units import parse_size, show_size
from pwflow.data.result_cache import ResultCache
from pwflow.errors import PwflowError


def trim_cache(request: UserRequest, settings: Settings) -> int:
    try:
        size = parse_size(request.subject)
    except ValueError as error:
        raise PwflowError(f"--cache-trim: {error}") from None
    if not settings.cache:
        raise PwflowError("--cache-trim: no cache is set; name it with --cache, or with 'cache' in pwflow.yml")
    cache = ResultCache(settings.cache)
    try:
        dropped, kept, problem = cache.trim(size, request.dry)
    except OSError as error:
        raise PwflowError(f"cannot trim the cache {cache.name}: {error.strerror or error}") from None
    verb, total = "would drop" if request.dry else "dropped", len(dropped) + len(kept)
    say(f"{verb} {len(dropped):,} of {total:,} entries ({show_size(sum(dropped))}), leaving {show_size(sum(kept))}")
    if problem and sum(kept) > size:
        raise PwflowError(f"the rest of {cache.name} is not this user's to drop: {problem.strerror or problem}")
    return 0
