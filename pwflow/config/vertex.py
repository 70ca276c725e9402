"""The options of a Vertex AI job, as a task's `vertex=` and a hosts file's section give them. Raises ValueError."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from pwflow.config.settings import switch, whole_number
from pwflow.config.units import parse_duration
from pwflow.config.yamlfile import known_keys

PROGRAM_SPECS = ("containerSpec", "pythonPackageSpec")


def read_options(value: object) -> dict[str, Any]:
    if value is True:
        return {}
    if not isinstance(value, Mapping):
        raise ValueError(f"{value!r} is not a dict of options, like {{'machine_type': 'n1-standard-8'}}")
    options = {}
    for key, given in known_keys(value, OPTIONS).items():
        try:
            if given is not None:
                options[key] = OPTIONS[key](given)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return options


def matching(pattern: str, what: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if type(value) not in (str, int) or not re.fullmatch(pattern, str(value).strip()):
            raise ValueError(f"{value!r:.200} is not {what}")
        return str(value).strip()

    return read


def _camel_case(value: Any) -> Any:
    """Google's Python examples write `container_spec`, and its REST examples `containerSpec`."""
    if isinstance(value, Mapping):
        named = {re.sub("_(.)", lambda found: found[1].upper(), str(key)): item for key, item in value.items()}
        return {key: _camel_case(item) for key, item in named.items() if item is not None}
    return [*map(_camel_case, value)] if isinstance(value, list | tuple) else value


def _pools(value: object) -> list[dict[str, Any]]:
    pools = _camel_case(value)
    if not (pools and isinstance(pools, list) and all(isinstance(pool, dict) for pool in pools)):
        raise ValueError("give a list with a dict for each worker pool")
    for number, pool in enumerate(pools, 1):
        specs = [pool[key] for key in PROGRAM_SPECS if key in pool]
        # An empty pool skips a role, such as that of the parameter servers, on the way to a later one.
        is_skipped = not pool and 1 < number < len(pools)
        if not is_skipped and (len(specs) != 1 or not isinstance(specs[0], dict)):
            raise ValueError(f"pool {number} needs either a containerSpec or a pythonPackageSpec")
        for spec in specs:
            required = ["imageUri"] if "containerSpec" in pool else ["executorImageUri", "packageUris", "pythonModule"]
            if missing := [key for key in required if not spec.get(key)]:
                raise ValueError(f"pool {number} has no {missing[0]}")
            if not all(isinstance(spec.get(key, []), list) for key in ("command", "args", "env")):
                raise ValueError(f"in pool {number}, command, args and env must be lists")
    return list(pools)


_word = matching(r"[!-~]{1,500}", "one word")
OPTIONS: dict[str, Callable[[Any], Any]] = {
    "display_name": matching(r".{1,128}", "a name of up to 128 characters"),
    "machine_type": _word,
    "accelerator_type": lambda value: _word(value).upper().replace("-", "_"),
    "accelerator_count": lambda value: whole_number(value, 0, 999_999),
    "replica_count": lambda value: whole_number(value, 1, 999_999),
    "boot_disk_type": _word,
    "boot_disk_size_gb": lambda value: whole_number(value, 1, 999_999),
    "timeout": parse_duration,
    "restart_job_on_worker_restart": switch,
    "service_account": _word,
    "network": _word,
    "output_uri_prefix": lambda value: matching(r"gs://[a-z0-9][\w.-]+(/[^\0\n$]*)?", "a gs:// URL")(value).rstrip("/"),
    "worker_pool_specs": _pools,
}
