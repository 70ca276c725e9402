"""The host lists of other tools, and the names that ssh takes."""

import re

import pytest

from pwflow.cluster.hosts_file import read_hosts
from pwflow.cluster.spec import HostSpec as Host
from pwflow.errors import PwflowError

PAIR = [Host("n1", 4), Host("n2", 2)]
INVENTORY = """\
; our machines
lone:2200
[web]
w[01:02] ansible_user=www role="front end"
[db]
w02
primary ansible_host=10.0.0.5 ansible_port=2222 cores=8
here ansible_connection=local
[lab:children]
db
[lab:vars]
ansible_python_interpreter = /opt/python
[all:vars]
ansible_user=me
ansible_become=true
"""
IN_LAB = {"labels": frozenset({"db", "lab"}), "python": "/opt/python"}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "machines").write_text(text, encoding="utf-8")
        return [host._replace(place=None) for host in read_hosts(str(tmp_path / "machines")).hosts]

    return read


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n1:4 ifhn=n1-ib\nn2:2 binding=user:0,1 iface=ib0", PAIR),
        ("n1 slots=4 max-slots=8\nn2 ncpus=2", PAIR),
        ("n1 slots=4 username=me port=22", [Host("n1", 4, user="me", port=22)]),
        ("n1 4 all.q@n1 UNDEFINED\nn2 1 all.q@n2 0,0:0,1\nn2 1 long.q@n2 <NULL>", PAIR),
        ("n1 4 n2 2", PAIR),
        ("n1 n1 n1 n1 n2 n2", PAIR),
        ("4*n1:2*n2", PAIR),
        ("n1 np=4 gpus=1 big fast", [Host("n1", 4, gpus=1, labels=frozenset({"big", "fast"}))]),
        ("4/n1\n2/n2", PAIR),
        (":\nme@n1", [Host("localhost"), Host("n1", user="me")]),
        ("2/:\n@a+b/4/n1:22", [Host("localhost", 2), Host("n1", 4, port=22, labels=frozenset("ab"))]),
        ("ssh -p2222 n1\n2//usr/bin/ssh -l me n2", [Host("n1", port=2222), Host("n2", 2, user="me")]),
        ("ssh:me@n[1-2]", [Host("n1", user="me"), Host("n2", user="me")]),
        ("me@n1:22", [Host("n1", user="me", port=22)]),
        ("n1:22\nme@n2:8", [Host("n1", 22), Host("n2", 8, user="me")]),
        ("n1:22\nn2:2222 me", [Host("n1", port=22), Host("n2", user="me", port=2222)]),
        ("[fd00::1]:22", [Host("fd00::1", port=22)]),
        ("10.0.0.1\tn1 n1.lab\n10.0.0.2 n2", [Host("n1"), Host("n2")]),
        ("n[1:2] 2", [Host("n1", 2), Host("n2", 2)]),
        (
            INVENTORY,
            [
                Host("lone", user="me", port=2200),
                Host("w01", user="www", labels=frozenset({"web"})),
                Host("w02", user="www", python="/opt/python", labels=frozenset({"web", "db", "lab"})),
                Host("10.0.0.5", 8, user="me", port=2222, **IN_LAB),
                Host("localhost", **IN_LAB),
            ],
        ),
    ],
)
def test_a_list_is_read_as_its_tool_reads_it(read, text, hosts):
    assert read(text) == hosts


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("n1\n4/ssh -i key n2", 2, "put the rest in your ssh config"),
        ("n1\n#include more", 2, "#include is not followed"),
        ("10.0.0.1 n1\n127.0.0.1 localhost", 2, "one host and its cores"),
        ("[web]\nn1 ansible_ssh_private_key_file=key", 2, "cannot be honoured"),
        ("[web]\nn1\n[web:vars]\nansible_connection=winrm", 4, "not by 'winrm'"),
        ("[options]\ndepth = 3", 2, "not a hosts file"),
        ("DEPTH=3", 1, "not a hosts file"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_its_line(read, text, line, cause):
    with pytest.raises(PwflowError, match=re.escape(cause)) as caught:
        read(text)
    assert caught.value.place[1] == line


@pytest.mark.parametrize("name", ["gate+n1", "n+2", "gate/n1", "a%b", "a=b", "a~b", "box:web", "nœud", "fe80::1%eth0"])
def test_an_alias_that_ssh_takes_is_the_name_of_the_machine(tmp_path, name):
    (tmp_path / "hosts.yml").write_text(f'- {{name: "{name}", user: lab\\me+x}}', encoding="utf-8")
    [host] = read_hosts(str(tmp_path / "hosts.yml")).hosts
    assert (host.name, host.machine, host.user) == (name, name, "lab\\me+x")
