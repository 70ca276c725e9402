"""For each kind of environment, the shell code that builds it and the code that enters it.

All of it is POSIX sh, since it also runs in images that have no bash. A build starts among copies of its files, with
`$file` for the one that was named, `$prefix` for the folder to make, and `$python` for the interpreter of the key.
"""

from __future__ import annotations

import shlex

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.protocol import Message

SAID = "pwflow-found:"
"""Starts each line that a probe prints. The user's set-up lines may print too."""
FOR_PYTHON = ("requirements", "uv.lock", "pylock")
FOR_CONDA = ("conda", "conda-list")

_PLATFORM = f"""[ ! -r /etc/os-release ] || . /etc/os-release
echo "{SAID}${{ID-}} ${{VERSION_ID-}} $(uname -sm)"
"""
_PYTHON = f"""command -v python3 >/dev/null || {{ echo "there is no python3 on PATH" >&2; exit 127; }}
python3 -c 'import os, sys; print("{SAID}%s %s\\n{SAID}%s" % (
    sys.implementation.name, sys.version.split()[0],
    os.path.realpath(getattr(sys, "_base_executable", sys.executable))))'
"""
# A copy does not change when uv's cache does, and Python actions write no bytecode.
_UV = """export UV_PYTHON_DOWNLOADS=never UV_LINK_MODE=copy UV_COMPILE_BYTECODE=1 UV_NO_PROGRESS=1
unset PYTHONPATH PYTHONHOME VIRTUAL_ENV PIP_USER PIP_TARGET PIP_PREFIX
uv=$(command -v uv || true)
"""
_ANY_UV = f"""{_UV}if [ -z "$uv" ]; then
    "$python" -m venv .pwflow-uv
    .pwflow-uv/bin/python -m pip install --no-input --disable-pip-version-check uv
    uv=$PWD/.pwflow-uv/bin/uv
fi
"""
_UV_INSTALL = """"$uv" venv --no-project --python "$python" "$prefix"
"$uv" pip install $anew --python "$prefix/bin/python" -r "$file"
"""
_CONDA = """for conda in micromamba mamba conda "${MAMBA_EXE-}" "${CONDA_EXE-}" ""; do
    ! command -v "$conda" >/dev/null || break
done
[ -n "$conda" ] || { echo "none of micromamba, mamba and conda is on PATH" >&2; exit 127; }
export CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true PYTHONNOUSERSITE=1
unset PYTHONPATH PYTHONHOME
"""
_BUILDS = {
    "requirements": f"""{_UV}if [ -n "$uv" ]; then
{_UV_INSTALL}else
"$python" -m venv "$prefix"
"$prefix/bin/python" -m pip install --no-input --disable-pip-version-check -r "$file"
fi""",
    "pylock": _ANY_UV + _UV_INSTALL,
    "uv.lock": f"""{_ANY_UV}export UV_PROJECT_ENVIRONMENT="$prefix"
"$uv" sync $anew --frozen --no-install-workspace --no-editable --python "$python\"""",
    "conda": _CONDA + '"$conda" env create --quiet --prefix "$prefix" --file "$file"',
    "conda-list": _CONDA + '"$conda" create --quiet --prefix "$prefix" --file "$file"',
    "script": """cp -pR . "$prefix"
cd "$prefix"
export PWFLOW_SOFTWARE="$prefix" PATH="$prefix/bin:$PATH"
if command -v bash >/dev/null; then bash -e -o pipefail "$file"; else sh -e "$file"; fi""",
}
_ENTER = 'export PWFLOW_SOFTWARE={0} PATH={0}/bin:"$PATH"\n'
_ENTER_PYTHON = 'export VIRTUAL_ENV="$PWFLOW_SOFTWARE"; unset PYTHONHOME\n'
# Packages' own scripts are not written for `set -e`, which does not hold to the left of `||`.
_ENTER_CONDA = """export CONDA_PREFIX="$PWFLOW_SOFTWARE" PYTHONNOUSERSITE=1; unset PYTHONHOME VIRTUAL_ENV
for pwflow_script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    [ ! -f "$pwflow_script" ] || . "$pwflow_script" || true
done
"""
_ENTER_SCRIPT = 'if [ -f "$PWFLOW_SOFTWARE/activate.sh" ]; then . "$PWFLOW_SOFTWARE/activate.sh"; fi\n'


def probe_script(kind: str) -> str:
    """It prints the platform, and where that matters the interpreter's version and its path."""
    return _PLATFORM + _PYTHON * (kind in FOR_PYTHON)


def build_script(software: Message, folder: str, prefix: str, python: str) -> str:
    # Else uv takes the wheel that it has built from a folder before, though the code in it has changed.
    anew = "--reinstall" * software["reads_in_place"]
    values = {"file": software["file"], "prefix": prefix, "python": python, "anew": anew}
    given = " ".join(f"{name}={shlex.quote(value)}" for name, value in values.items())
    return f"cd {shlex.quote(folder)}\n{given}\n{_BUILDS[software['kind']]}"


def activation(software: Message, prefix: str) -> str:
    kind = software["kind"]
    own = _ENTER_PYTHON if kind in FOR_PYTHON else _ENTER_CONDA if kind in FOR_CONDA else _ENTER_SCRIPT
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in software["variables"].items())
    return _ENTER.format(shlex.quote(prefix)) + exports + own
