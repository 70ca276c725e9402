"""Shell code that hands pip's index settings to uv, which reads neither pip's variables nor its files.

It runs within the build, since set-up lines may change those settings, and since a password in one of them must not
appear on a command line. It sets uv's variables where they are unset, and `$no_index` to an option or to nothing.
"""

from __future__ import annotations

import shlex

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
FOR_UV = f'for_uv=$("$python" -I -c {shlex.quote(_TRANSLATE)} "$names_index")\neval "$for_uv"\n'
