"""Every form of hosts file, and what is said about a wrong one."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pwflow.cluster.hosts_file import read_hosts
from pwflow.cluster.spec import HostSpec
from pwflow.errors import PwflowError


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, name="hosts.yml"):
        Path(name).write_text(text, encoding="utf-8")
        return read_hosts(name)

    return read


def cores(cluster):
    return {host.name: host.cores for host in cluster.hosts}


def placeless(specs):
    return [spec._replace(place=None) for spec in specs]


def test_the_full_form(read):
    Path("ssh_config").touch()
    cluster = read("""\
SSH:
  options: [-F, ssh_config, -4q, -o Port=22]
  transport: OpenSSH
defaults: {python: env X=1 python3, user: me}
hosts:
  - name: node[01-02]
    Cores: "32"
  - {name: gpu1, mem: 256G, gpus: 4, labels: [a100], port: 2222, workdir: /w, python: [/my python], user: }
  - {name: "inner[1]", branch: gateway}
  - localhost 4
""")
    usual = {"python": "env X=1 python3", "user": "me"}
    assert placeless(cluster.hosts) == [
        HostSpec("node01", 32, **usual),
        HostSpec("node02", 32, **usual),
        HostSpec("gpu1", None, 256 << 30, 4, frozenset({"a100"}), None, 2222, "'/my python'", "/w"),
        HostSpec("inner1", branch="gateway", **usual),
        HostSpec("localhost", 4, python="env X=1 python3"),
    ]
    assert [host.place[1] for host in cluster.hosts] == [6, 6, 8, 9, 10]
    assert placeless(cluster.gateways) == [HostSpec("gateway", **usual)]
    assert cluster.ssh_options == ("-F", str(Path("ssh_config").absolute()), "-4", "-o", "Port=22")
    assert cluster.transport == "openssh"


@pytest.mark.parametrize("name", ["hosts.yml", "machines"])
@pytest.mark.parametrize(
    "text",
    [
        "- n1 2\n- n2 2",
        '["n[1-2] 2"]',
        "n1: 2\nn2: 2",
        "n[1-2]: {cores: 2}",
        "- n1: 2\n- n2: 2",
        "hosts: {n1: 2, n2: 2}",
        "hosts: |\n  n1 2\n  n2 2",
        "defaults: {cores: 2}\nhosts: [n1, n2, n1]",
        "hosts: [n1 1, n2 2, N1 1, n2]",
        "# ours: two\n\nn[[1-2]]\t2  # each\n",
        "n1 2 1.5 0\nn2 2",
        "- localhost:\n  - n[[1-2]] 2",
        "n1 slots=2 max_slots=8\nn2 max-slots = 2",
        "n1:2\nn2:2",
        "n1\nn2\nn1\nn2",
    ],
)
def test_forms_that_mean_the_same(read, text, name):
    assert placeless(read(text, name).hosts) == [HostSpec("n1", 2), HostSpec("n2", 2)]


def test_a_bare_name_is_one_core_only_in_a_pbs_file(read, monkeypatch):
    assert cores(read("a\nb")) == {"a": None, "b": None}
    assert cores(read("n[1-2]\nn2")) == {"n1": None, "n2": None}
    assert cores(read("a\na\nb")) == {"a": 2, "b": 1}
    monkeypatch.setenv("PBS_NODEFILE", str(Path("123.pbs").absolute()))
    assert cores(read("a\nb", "123.pbs")) == {"a": 1, "b": 1}


@pytest.mark.parametrize("name", ["010", "1e3", "no", "null", "1.10", "0x1F", "fd00::1"])
@pytest.mark.parametrize("form", ["- {}", "{}: 2", "hosts:\n- name: {}", "{} 2"])
def test_names_that_yaml_would_convert(read, form, name):
    assert list(cores(read(form.format(name)))) == [name]


def test_labels_join_and_a_user_may_lead_the_name(read):
    [host] = read("- me@a labels=x\n- {name: a, labels: [y]}").hosts
    assert (host.user, host.labels) == ("me", {"x", "y"})


@pytest.mark.parametrize("text", ["- gate:\n  - gate 1\n  - a 2", "gate: [gate 1, a 2]"])
def test_pwrakes_branches(read, text):
    cluster = read(text)
    assert placeless(cluster.hosts) == [HostSpec("gate", 1), HostSpec("a", 2, branch="gate")]
    assert placeless(cluster.gateways) == [HostSpec("gate")]


def test_a_gateway_that_is_listed_logs_in_as_listed(read):
    cluster = read("defaults: {branch: GATE, user: me}\nhosts: [a, {name: gate, port: 2, cores: 8}]")
    assert [host.branch for host in cluster.hosts] == ["gate", None]
    assert placeless(cluster.gateways) == [HostSpec("gate", user="me", port=2)]


def test_an_ssh_config_is_found_beside_the_hosts_file(read, tmp_path):
    Path("site").mkdir()
    Path("site/config").touch()
    assert read("ssh: {options: -F config}\nhosts: a", "site/h.yml").ssh_options[1] == f"{tmp_path}/site/config"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("# none\n", 0, "lists no hosts"),
        ("defaults: {cores: 1}", 0, "no 'hosts' section"),
        ("hosts:\n- name: a\n  core: 2", 3, "did you mean 'cores'"),
        ("hots:\n- a 2", 1, "did you mean 'hosts'"),
        ("nodes:\n- a 2", 1, "did you mean 'hosts'"),
        ("hosts: [a]\ndefault: {}", 2, "did you mean 'defaults'"),
        ("hosts:\n- cores: 2", 2, "has no 'name'"),
        ("a 2\nb 0", 2, "leave the number out"),
        ("a 2\nb c", 2, "one host and its cores"),
        ("a:2222 gpus=1", 1, "write port=2222"),
        ("a:2 slots=3", 1, "'cores' twice"),
        ("- {name: a, mem: 256}", 1, "give a unit"),
        ("- {name: a, port: 70000}", 1, "limit of 65,535"),
        ('- {name: a, python: "\'open"}', 1, "python: No closing quotation"),
        ("- a port=1\n- b\n- A port=2", 3, "has port 2 here, but 1 on line 1"),
        ("- a branch=b\n- b branch=c", 2, "itself behind the branch 'c'"),
        ("- name: -oProxyCommand=x", 1, "not a host name"),
        ("- a$(id)", 1, "not a host name"),
        ("- {name: a, branch: 'b;c'}", 1, "not a host name"),
        ("- {name: a, user: -x}", 1, "not a user name"),
        ("- '`id`@a'", 1, "not a user name"),
        ("hosts: [a]\nstorage: gfarm", 2, "not one of shared, staged"),
        ("samples: [a, b]\nref: x.fa", 1, "not a hosts file"),
        ("depth: 3\nref: x.fa", 2, "not a hosts file"),
        ("threads: 4", 1, "not a hosts file"),
        ("127.0.0.1 localhost", 1, "not a hosts file"),
        ("a[1-60000]\nb[1-60000]", 2, "more hosts than the limit of 100,000"),
        ("[", 1, "not valid YAML"),
        pytest.param("hosts: a\nssh: {options: " + "x" * 40_000 + "}", 2, "limit of 32,768 characters", id="long"),
        ("hosts: a\nssh: {transport: paramico}", 2, "did you mean 'paramiko'"),
        ("hosts: a\nssh:\n options:\n - -o\n - StrictHostKeyChecking=no", 5, "host keys are always checked"),
        ("hosts: a\nssh: {options: [-4ostricthostkeychecking accept-new]}", 2, "host keys are always checked"),
        ("hosts: a\nssh: {options: -tt}", 2, "-t cannot be used"),
        ("hosts: a\nssh: {options: [other-host]}", 2, "is not an option"),
        ("hosts: a\nssh: {options: [-i]}", 2, "-i needs a value"),
        ("hosts: a\nssh: {options: [-F, absent]}", 2, "'absent' does not exist"),
    ],
)
def test_a_mistake_names_its_line_and_cause(read, text, line, cause):
    with pytest.raises(PwflowError, match=re.escape(cause)) as caught:
        read(text)
    assert caught.value.place == ("hosts.yml", line)


def test_a_missing_file(tmp_path):
    with pytest.raises(PwflowError, match="No such file"):
        read_hosts(str(tmp_path / "hosts.yml"))


PIECES = [
    *("hosts: ", "defaults: ", "ssh: ", "options: ", "name: ", "cores: ", "branch: ", "labels: ", "user: ", "python: "),
    *("\n", "\n  ", "\n- ", "- ", "a", "b", "4", "[1-2]", "slots=", "&x ", "*x", "<<: ", "-o", "null", "localhost"),
    *" \t:,[]{}@#'\"$;~-=\\é",
]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.sampled_from(["", "hosts:\n- ", "- {name: a, "]))
def test_any_text_gives_safe_hosts_or_a_place(read, text, start):
    try:
        cluster = read(start + text + "}" * start.count("{"))
    except PwflowError as error:
        assert error.place[0] == "hosts.yml"
        return
    assert len({host.name.lower() for host in cluster.hosts}) == len(cluster.hosts) > 0
    assert {host.branch for host in cluster.hosts} - {None} == {gateway.name for gateway in cluster.gateways}
    for host in cluster.hosts + cluster.gateways:
        assert re.fullmatch(r"\w[\w.@=~#:\\-]* [\w:][\w.=~#:-]*", f"{host.user or 'me'} {host.name}")
