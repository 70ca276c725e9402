"""Make for clusters. These are all the public names; every module under this package is private."""

from pwflow.version import __version__ as __version__

_HOMES = {
    "errors": ("PwflowError",),
    "running": ("Result", "RunFailed"),
    "api": "Workflow file rule task later optional param include namespace table script on url".split(),
    "remote.finding": ("glob", "match"),
    "remote.patterns": ("expand",),
    "remote.shell": ("sh",),
    "remote.view": ("TaskView",),
}
__all__ = [
    "Workflow",
    "Result",
    "RunFailed",
    "PwflowError",
    "TaskView",
    "file",
    "rule",
    "task",
    "later",
    "optional",
    "param",
    "include",
    "namespace",
    "table",
    "script",
    "on",
    "sh",
    "glob",
    "match",
    "url",
    "expand",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.api import (
        Workflow,
        file,
        include,
        later,
        namespace,
        on,
        optional,
        param,
        rule,
        script,
        table,
        task,
        url,
    )
    from pwflow.errors import PwflowError
    from pwflow.remote.finding import glob, match
    from pwflow.remote.patterns import expand
    from pwflow.remote.shell import sh
    from pwflow.remote.view import TaskView
    from pwflow.running import Result, RunFailed
else:

    def __getattr__(name):
        # Imported on first use, so that `pwflow --version` and each SSH login do not load the engine.
        for home, names in _HOMES.items():
            if name in names:
                return getattr(__import__(f"pwflow.{home}", fromlist=names), name)
        raise AttributeError(f"module 'pwflow' has no attribute {name!r}", name=name, obj=__import__("pwflow"))

    def __dir__():
        return [*__all__, "__version__"]
