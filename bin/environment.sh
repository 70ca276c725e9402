# Sourced by the scripts beside it: makes sure that .venv/ in the checkout at $_pwflow_root is set up.
#
# Tasks inherit this shell's environment, so nothing here exports a variable, changes one of the user's, sets an
# option or changes folder. When .venv/ is ready, no process is started.

# _pwflow_prepare run|dev
_pwflow_prepare() {
    local _pwflow_stamp=$_pwflow_root/.venv/pwflow-$1.stamp _pwflow_place _pwflow_made _pwflow_wanted
    if [[ -f $_pwflow_stamp && -x $_pwflow_root/.venv/bin/python ]]; then
        # A stamp holds where the checkout was, a NUL, and the pyproject.toml that was installed.
        { IFS= read -rd '' _pwflow_place; IFS= read -rd '' _pwflow_made || :; } <"$_pwflow_stamp"
        IFS= read -rd '' _pwflow_wanted <"$_pwflow_root/pyproject.toml" || :
        [[ $_pwflow_place -ef $_pwflow_root && $_pwflow_made == "$_pwflow_wanted" ]] && return
    fi
    (_pwflow_set_up "$1") </dev/null >&2
}

_pwflow_set_up() {
    local name fallback=
    for name in python3 python3.{15..10} python; do
        if "$name" -c 'import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            exec "$name" -I "$_pwflow_root/bin/make_venv.py" "$1"
        elif [[ -z $fallback ]] && "$name" -c '' 2>/dev/null; then
            fallback=$name
        fi
    done
    if [[ -z $fallback ]]; then
        echo "pwflow: needs Python 3.10 or later, and there is no python3 on PATH."
    elif "$fallback" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "pwflow: $fallback lacks its venv or ensurepip module. On Debian and Ubuntu: apt install python3-venv"
    else
        echo "pwflow: needs Python 3.10 or later, but $fallback is $("$fallback" -V 2>&1)." \
            "Put a newer one on PATH; on a cluster, try 'module avail python'."
    fi
    exit 2
}
