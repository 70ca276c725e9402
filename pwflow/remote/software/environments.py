"""For each kind of environment, the shell code that builds it and the code that enters it.

All of it is POSIX sh, since it also runs in images that have no bash. A build starts among copies of its files, with
`$file` for the one that was named, `$prefix` for the folder to make, and `$python` for the interpreter of the key.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from contextlib import suppress
from glob import escape, glob

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable

    from pwflow.remote.wire.messages import SoftwareFiles

# This program hands pip's index settings to uv, which reads neither pip's variables nor its files. It runs within the
# build, since set-up lines may change those settings, and since a password in them must not appear on a command line.
# It prints shell code that sets uv's variables where they are unset, and `$no_index` to an option or to nothing.
_TRANSLATE = """
import configparser, os, shlex, sys
env = os.environ
user = env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
system = [folder + "/pip/pip.conf" for folder in (env.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
system.append("/etc/pip.conf")
own = [os.path.expanduser("~/.pip/pip.conf"), user + "/pip/pip.conf"]
chosen = env.get("PIP_CONFIG_FILE", "")
for_uv = env.get("UV_CONFIG_FILE") or user + "/uv/uv.toml"
if os.path.isfile(for_uv) and b"index" in open(for_uv, "rb").read():
    system = []
paths = [] if chosen == os.devnull else system + ([chosen] if os.path.exists(chosen) else own)

sections = {"global": {}, "install": {}}
for path in paths:
    parser = configparser.RawConfigParser()
    try:
        parser.read(path, "utf-8-sig")
    except (configparser.Error, UnicodeError):
        sys.exit(path + " is not a valid configuration file of pip")
    for section in filter(parser.has_section, sections):
        sections[section].update(parser.items(section))
variables = {name[4:].lower(): value for name, value in env.items() if name.startswith("PIP_")}
pip = {}
for source in (sections["global"], sections["install"], variables):
    pip.update((name.replace("_", "-").lstrip("-"), value) for name, value in source.items() if value)

def words(name):
    return " ".join(pip.get(name, "").split())

uv_has_index = any(map(env.get, ("UV_DEFAULT_INDEX", "UV_INDEX_URL")))
links = [os.path.expanduser(link) for link in words("find-links").split()]
uv = {
    "UV_INDEX_URL": "" if uv_has_index or sys.argv[1] else words("index-url"),
    "UV_EXTRA_INDEX_URL": words("extra-index-url"),
    "UV_INDEX_STRATEGY": "unsafe-best-match" if words("extra-index-url") else "",
    "UV_FIND_LINKS": ",".join(link for link in links if "://" in link or os.path.exists(link)),
    "UV_INSECURE_HOST": words("trusted-host"),
    "SSL_CERT_FILE": os.path.expanduser(pip.get("cert", "")),
    "SSL_CLIENT_CERT": os.path.expanduser(pip.get("client-cert", "")),
    "ALL_PROXY": words("proxy"),
}
for name, value in uv.items():
    if value and not env.get(name):
        print("export %s=%s" % (name, shlex.quote(value)))
has_none = words("no-index").lower() in ("1", "y", "yes", "t", "true", "on")
print("no_index=" + ("--no-index" if has_none and not uv_has_index else ""))
"""
# For pip, an index that the requirements name comes before the one of its settings. uv has it the other way round.
_FOR_UV = f'for_uv=$("$python" -I -c {shlex.quote(_TRANSLATE)} "$names_index")\neval "$for_uv"\n'


SAID = "pwflow-found:"  # this starts each line that a probe prints, since the user's set-up lines may print too
FOR_PYTHON = ("requirements", "uv.lock", "pylock", "existing venv")
FOR_CONDA = ("conda", "conda-list", "conda-lock", "pixi", "pixi.lock", "existing conda")
EXISTING = ("existing venv", "existing conda", "existing prefix")
TAKES_PINS = ("requirements", "conda")
UNLOCKED = (*TAKES_PINS, "pixi")
"""The kinds whose files leave the installer to choose versions."""
_SEARCH_PATHS_OF = {
    "python3": ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONPLATLIBDIR"),
    "R": ("R_LIBS", "R_LIBS_USER", "R_LIBS_SITE", "R_HOME"),
    "perl": ("PERL5LIB", "PERLLIB", "PERL5OPT", "PERL_LOCAL_LIB_ROOT", "PERL_MM_OPT", "PERL_MB_OPT"),
    "ruby": ("RUBYLIB", "GEM_HOME", "GEM_PATH"),
    "julia": ("JULIA_LOAD_PATH", "JULIA_PROJECT"),
    "node": ("NODE_PATH",),
    "java": ("CLASSPATH",),
    "lua": ("LUA_PATH", "LUA_CPATH"),
}
SEARCH_PATHS = tuple(name for names in _SEARCH_PATHS_OF.values() for name in names)
"""The variables by which an interpreter would find other packages before those of an environment or an image."""
_PINS = ".pwflow-pins.txt"  # the file of constraints for pip, in the folder that a build starts in
_OF_CONDA = "conda/"
_PACKAGE = re.compile(
    r"(?:(?:.*/)?conda-meta/(.+)-([^-]+)-[^-]+\.json|(?!.*/_?vendor/)(?:.*/)?([^/-]+)-([^/-]+)\.dist-info)"
)
_INSTALLERS = ("pip", "setuptools", "wheel")
"""These packages count for no version, since venv adds them and uv does not."""
_CREDENTIALS = re.compile(r"(https?://)(?:[^/\s\"]*@)?([^/\s\"]*)(?:/t/[\w-]+(?=/))?")
"""Matches the start of a URL, with any login before its host, and any token of a conda channel after it."""

_PLATFORM = f"""[ ! -r /etc/os-release ] || . /etc/os-release
echo "{SAID}${{ID-}} ${{VERSION_ID-}} $(uname -sm)"
"""
_PYTHON = f"""command -v python3 >/dev/null || {{ echo "there is no python3 on PATH" >&2; exit 127; }}
python3 -c 'import os, sys; print("{SAID}%s %s\\n{SAID}%s" % (
    sys.implementation.name, sys.version.split()[0],
    os.path.realpath(getattr(sys, "_base_executable", sys.executable))))'
"""
# uv copies files, which then do not change with its cache, and compiles them, since Python actions write no bytecode.
_UV = """export UV_PYTHON_DOWNLOADS=never UV_LINK_MODE=copy UV_COMPILE_BYTECODE=1 UV_NO_PROGRESS=1
unset PYTHONPATH PYTHONHOME VIRTUAL_ENV PIP_USER PIP_TARGET PIP_PREFIX
uv=$(command -v uv || true)
"""
_ANY_UV = f"""{_UV}if [ -z "$uv" ]; then
    "$python" -m venv .pwflow-uv
    .pwflow-uv/bin/python -m pip install --no-input --disable-pip-version-check uv
    uv=$PWD/.pwflow-uv/bin/uv
fi
{_FOR_UV}"""
_UV_INSTALL = """"$uv" venv --no-project --python "$python" "$prefix"
"$uv" pip install $anew $no_index --python "$prefix/bin/python" -r "$file" $pins
"""
_CONDA = """for conda in micromamba mamba conda "${MAMBA_EXE-}" "${CONDA_EXE-}" ""; do
    ! command -v "$conda" >/dev/null || break
done
[ -n "$conda" ] || { echo "none of micromamba, mamba and conda is on PATH" >&2; exit 127; }
export CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true PYTHONNOUSERSITE=1
unset PYTHONPATH PYTHONHOME
"""
_CONDA_LOCK = """case $(uname -sm) in
    "Linux x86_64") platform=linux-64 ;;
    "Darwin x86_64") platform=osx-64 ;;
    Darwin*) platform=osx-$(uname -m) ;;
    *) platform=linux-$(uname -m) ;;
esac
[ -f "$platform.txt" ] || { echo "it has no packages for $platform; lock it for that platform too" >&2; exit 1; }
"$conda" create --quiet --prefix "$prefix" --file "$platform.txt"
[ ! -s "$platform.pip" ] || "$prefix/bin/python" -m pip install --no-input --no-deps -r "$platform.pip"
"""
# pixi puts an environment beside its manifest. Its activation is kept, less what only holds for this build.
_PIXI = """command -v pixi >/dev/null || { echo "pixi is not on PATH" >&2; exit 127; }
unset PYTHONPATH PYTHONHOME PIXI_PROJECT_MANIFEST PIXI_ENVIRONMENT_NAME PIXI_IN_SHELL
cp -pR . "$prefix"
cd "$prefix"
mkdir -p .pixi
echo 'detached-environments = false' >> .pixi/config.toml
pixi install --no-progress --manifest-path "$file"
pixi shell-hook --frozen --shell bash --change-ps1 false --no-completions --manifest-path "$file" |
    awk '!/^export PIXI_/ && !(/^export PATH=/ && !seen++)' > activate.sh
"""
_BUILDS = {
    "requirements": f"""{_UV}if [ -n "$uv" ]; then
{_FOR_UV}{_UV_INSTALL}else
"$python" -m venv "$prefix"
"$prefix/bin/python" -m pip install --no-input --disable-pip-version-check -r "$file" $pins
fi""",
    "pylock": _ANY_UV + _UV_INSTALL,
    "uv.lock": f"""{_ANY_UV}export UV_PROJECT_ENVIRONMENT="$prefix"
"$uv" sync $anew $no_index --frozen --no-install-workspace --no-editable --python "$python\"""",
    "conda": _CONDA + f'[ -z "$pins" ] || export PIP_CONSTRAINT="${{PIP_CONSTRAINT-}} {_PINS}"\n'
    '"$conda" env create --quiet --prefix "$prefix" --file "$file"',
    "conda-list": _CONDA + '"$conda" create --quiet --prefix "$prefix" --file "$file"',
    "conda-lock": _CONDA + _CONDA_LOCK,
    "pixi": _PIXI,
    "pixi.lock": _PIXI,
    "script": """cp -pR . "$prefix"
cd "$prefix"
export PWFLOW_SOFTWARE="$prefix" PATH="$prefix/bin:$PATH"
if command -v bash >/dev/null; then bash -e -o pipefail "$file"; else sh -e "$file"; fi""",
}
_ENTER = 'export PWFLOW_SOFTWARE={0} PATH={0}/bin:"$PATH"\n'
_ENTER_PYTHON = 'export VIRTUAL_ENV="$PWFLOW_SOFTWARE"; unset PYTHONHOME\n'
# Python and R look in the user's home before their own packages, even if no variable says so.
WITHOUT_USER_PACKAGES = {
    "python3": '[ -n "${PYTHONUSERBASE-}" ] || export PYTHONNOUSERSITE="${PYTHONNOUSERSITE-1}"',
    "R": 'export R_LIBS_USER="${R_LIBS_USER-NULL}"',
}
_IF_ITS_OWN = 'case $(command -v {} || true) in "$PWFLOW_SOFTWARE"/*) {} ;; esac\n'
# Packages' own scripts are not written for `set -e`, which does not hold to the left of `||`.
_ENTER_CONDA = """export CONDA_PREFIX="$PWFLOW_SOFTWARE"; unset PYTHONHOME VIRTUAL_ENV
for pwflow_script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    [ ! -f "$pwflow_script" ] || . "$pwflow_script" || true
done
"""
_ENTER_SCRIPT = 'if [ -f "$PWFLOW_SOFTWARE/activate.sh" ]; then . "$PWFLOW_SOFTWARE/activate.sh"; fi\n'


def probe_script(kind: str) -> str:
    """Returns a script that prints the platform, and where that matters the interpreter's version and its path."""
    return _PLATFORM + _PYTHON * (kind in FOR_PYTHON)


def build_script(software: SoftwareFiles, folder: str, prefix: str, python: str, has_pins: bool) -> str:
    # Without --reinstall, uv reuses the wheel that it once built from a folder, though the code there has changed.
    anew = "--reinstall" * software["reads_in_place"]
    values = {"file": software["file"], "prefix": prefix, "python": python, "anew": anew}
    values.update(pins=f"-c {_PINS}" * has_pins, names_index="yes" * software["names_index"])
    given = " ".join(f"{name}={shlex.quote(value)}" for name, value in values.items())
    return f"cd {shlex.quote(folder)}\n{given}\n{_BUILDS[software['kind']]}"


def root_of(kind: str, prefix: str) -> str:
    """Returns the folder that has an environment's `bin`, given the one that it was built in."""
    return prefix + "/.pixi/envs/default" * kind.startswith("pixi")


def activation(software: SoftwareFiles, prefix: str) -> str:
    kind = software["kind"]
    own = _ENTER_PYTHON if kind in FOR_PYTHON else _ENTER_CONDA if kind in FOR_CONDA else _ENTER_SCRIPT
    if kind.startswith("pixi"):
        own = 'unset PYTHONHOME VIRTUAL_ENV; . "$PWFLOW_SOFTWARE/../../../activate.sh" || true\n'
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in software["variables"].items())
    if kind not in FOR_PYTHON:  # a virtual environment has no user's packages anyway
        own += "".join(_IF_ITS_OWN.format(*pair) for pair in WITHOUT_USER_PACKAGES.items())
    return _ENTER.format(shlex.quote(prefix)) + exports + own


def search_paths_of(kind: str, prefix: str) -> list[str]:
    """Returns the search paths of the languages that an environment brings. A script may bring packages for any."""
    if kind not in FOR_CONDA:
        return list(_SEARCH_PATHS_OF["python3"] if kind in FOR_PYTHON else SEARCH_PATHS)
    languages = [name for name in _SEARCH_PATHS_OF if os.path.lexists(f"{prefix}/bin/{name}")]
    return [variable for name in languages for variable in _SEARCH_PATHS_OF[name]]


def unsetting(variables: Iterable[str], given: Container[str] = ()) -> str:
    """Returns a line to go before a task's set-up, so that it drops only what is inherited. `given` is its `env`."""
    names = [name for name in variables if name not in given]
    return f"unset {' '.join(names)}\n" if names else ""


def packages(prefix: str, paths: Iterable[str]) -> str:
    """Lists `NAME==VERSION` for each installed package: after `conda/` for conda's, before `@COMMIT` for git's."""
    found = set()
    for match in filter(None, map(_PACKAGE.fullmatch, paths)):
        name, version = filter(None, match.groups())
        with suppress(OSError, ValueError, LookupError), open(f"{prefix}/{match[0]}/direct_url.json", "rb") as file:
            version += "@" + json.load(file)["vcs_info"]["commit_id"][:12]
        if name not in _INSTALLERS:
            found.add(f"{_OF_CONDA * bool(match[1])}{name.lower()}=={version}")
    return " ".join(sorted(found))


def contents(kind: str, prefix: str) -> str:
    """Returns text that changes with what is installed in an environment that pwflow has not built."""
    if kind == "existing prefix":  # no installer keeps a list, so its programs stand for it
        programs = filter(os.path.exists, sorted(glob(escape(prefix) + "/bin/*")))
        return ascii(
            [(os.path.basename(path), os.path.getsize(path), int(os.path.getmtime(path))) for path in programs]
        )
    patterns = ("conda-meta/*.json", "lib/*/site-packages/*.dist-info")
    paths = [path[len(prefix) + 1 :] for pattern in patterns for path in glob(f"{escape(prefix)}/{pattern}")]
    python = []
    with suppress(FileNotFoundError), open(prefix + "/pyvenv.cfg", errors="replace") as file:
        python = [line for line in file if line.startswith("version")]
    return "".join(python) + packages(prefix, paths)


def versions_in(listed: str) -> dict[str, str]:
    """The versions by name in what `packages` has listed."""
    return dict(pin.split("==", 1) for pin in listed.split() if "==" in pin)


def write_pins(software: SoftwareFiles, folder: str, earlier: str) -> None:
    """Makes the build in `folder` choose the versions in `earlier`, which `packages` has listed."""
    pins = [pin for pin in earlier.split() if "@" not in pin]
    with open(os.path.join(folder, _PINS), "w") as file:
        file.writelines(pin + "\n" for pin in pins if not pin.startswith(_OF_CONDA))
    if software["kind"] == "conda":  # the master has rewritten its file as JSON
        with open(os.path.join(folder, software["file"]), "r+", encoding="utf-8") as file:
            document = json.load(file)
            document["dependencies"] += [pin[len(_OF_CONDA) :] for pin in pins if pin.startswith(_OF_CONDA)]
            file.seek(0)
            file.truncate()
            json.dump(document, file, indent=1, ensure_ascii=False)


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub(r"\1\2", text)


def remove_credentials(prefix: str, paths: Iterable[str]) -> None:
    """Installers note the URL that each package came from, and an environment may be shared or cached."""
    for path in paths:
        if re.search(r"(^|/)conda-meta/(history|[^/]+\.json)$|\.dist-info/direct_url\.json$", path):
            with open(os.path.join(prefix, path), "rb") as file:
                text = os.fsdecode(file.read())
            if (clean := without_credentials(text)) != text:
                with open(file.name, "wb") as rewritten:
                    rewritten.write(os.fsencode(clean))
