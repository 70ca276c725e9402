"""What the scanner finds in commands and scripts, without running them."""

import os

import pytest

from pwflow.frontends.workflowfile.discovery.process import INPUT, affects_result
from pwflow.frontends.workflowfile.discovery.scanner import Scanner

PROJECT = {
    "tool.py": "import helper",
    "helper.py": "",
    "tool.sh": '. "$(dirname "$0")/lib.sh"',
    "lib.sh": "",
    "a.yml": "",
    "b.yml": "",
    "plain": "",
    "my notes.txt": "",
    "run.log": "",
    "x.awk": "",
    "conf/c.yml": "",
    "conf/d.yml": "",
    "bin/prog": "#!/usr/bin/env python3\nimport beside",
    "bin/beside.py": "",
    "sub/tool.sh": "cat a.yml",
    "sub/a.yml": "",
    "pkg/__init__.py": "",
    "pkg/__main__.py": "from . import mod",
    "pkg/mod.py": "from .inner.deep import name",
    "pkg/inner/__init__.py": "",
    "pkg/inner/deep.py": "",
    "lib/far.py": "",
    "R/util.R": 'source("R/more.R")',
    "R/more.R": "",
    "lib/My/Mod.pm": "",
    "names.csv": "c,1\nd,2\n",
    "n1.txt": "",
    "n2.txt": "",
    "src/main.c": '#include <stdio.h>\n#include "near.h"\n# include <far.h>',
    "src/near.h": '#include "near.h"',
    "lib/far.h": "",
    "paper.tex": "\\graphicspath{{conf/}}\\input{sub/part}\n% \\input{plain}\n\\bibliography{other, refs}",
    "sub/part.tex": "\\includegraphics[width=1cm]{c.yml}",
    "refs.bib": "",
    "site/.Renviron": "",
    ".venv/pyvenv.cfg": "",
    ".venv/bin/tool": "",
}
PYTHON, SHELL = "tool.py helper.py", "tool.sh lib.sh"
PACKAGE = "pkg/__init__.py pkg/mod.py pkg/inner/__init__.py pkg/inner/deep.py"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(content))


@pytest.fixture
def root(tmp_path, monkeypatch):
    write(tmp_path, PROJECT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DIR", "sub")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return tmp_path


def reads(root, command, env=None):
    named = Scanner(str(root)).command(command, env or {})
    return {key for key in named.files - named.written if (root / key).is_file()}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python3 -u tool.py > /dev/null", PYTHON),
        ("bash -euo pipefail tool.sh", SHELL),
        ("./bin/prog plain", "bin/prog bin/beside.py plain"),
        ("PATH=$PWD/bin:$PATH prog", "bin/prog bin/beside.py"),
        ("export PATH=bin:$PATH; timeout 5 prog", "bin/prog bin/beside.py"),
        ("fit --config=a.yml k=b.yml -fx.awk < plain", "a.yml b.yml x.awk plain"),
        ("fit a.yml,b.yml @plain", "a.yml b.yml plain"),
        ("cat conf/*.yml", "conf/c.yml conf/d.yml"),
        ("cat n{1..2}.txt", "n1.txt n2.txt"),
        ("for i in $(seq 2); do cat n$i.txt; done", "n1.txt n2.txt"),
        ("f=a.txt; cat ${f/txt/yml}", "a.yml"),
        ("while IFS=, read -r a b; do cat conf/$a.yml; done < names.csv", "names.csv conf/c.yml conf/d.yml"),
        ("cat names.csv | while IFS=, read a b; do cat n$b.txt; done", "names.csv n1.txt n2.txt"),
        ("fit | while read a; do cat $a plain; done", "plain"),
        ("ls conf | wc -l; ls -l lib; diff -r R R", "conf/c.yml conf/d.yml R/util.R R/more.R"),
        ("""gnuplot -e 'plot "a.yml" using 1:2'""", "a.yml"),
        ("tar -C conf -cf - .", "conf/c.yml conf/d.yml"),
        ("tar -czf x.tgz -C conf c.yml", "conf/c.yml"),
        ("cd site; Rscript -e 1", "site/.Renviron"),
        ("perl -Ilib -MMy::Mod -e 1", "lib/My/Mod.pm"),
        ("time gcc -I lib -c src/main.c", "src/main.c src/near.h lib/far.h"),
        ("indent src/main.c paper.tex", "src/main.c paper.tex"),
        ("latexmk -pdf paper", "paper.tex sub/part.tex conf/c.yml refs.bib"),
        ("cat {a,b}.yml", "a.yml b.yml"),
        ("find . -name '*.yml'", "a.yml b.yml conf/c.yml conf/d.yml sub/a.yml"),
        ("find . -name '*.yml' -delete", ""),
        ("cd sub && bash tool.sh", "sub/tool.sh sub/a.yml"),
        ("(cd sub; cat a.yml); cat b.yml", "sub/a.yml b.yml"),
        ("pushd sub; popd; cat a.yml", "a.yml"),
        ("cd pwflow-output.x && python ../tool.py ../a.yml b.yml", PYTHON + " a.yml"),
        ("bash $DIR/tool.sh", "sub/tool.sh a.yml"),
        ('d=conf; cat "${d}/c.yml" ${NOT_SET:-a.yml}', "conf/c.yml a.yml"),
        ("for n in c d; do cat conf/$n.yml; done", "conf/c.yml conf/d.yml"),
        ("if true; then c=a.yml; else c=b.yml; fi; fit $c", "a.yml b.yml"),
        ("case $1 in plain) cat a.yml;; *) cat b.yml;; esac", "a.yml b.yml"),
        ('files=(a.yml b.yml); fit "${files[@]}"', "a.yml b.yml"),
        ("f=a.txt; cat ${f%.txt}.yml", "a.yml"),
        ('show() { cat "conf/$1.yml"; }; unused() { cat a.yml; }; show c', "conf/c.yml"),
        ("bash -c 'python tool.py'", PYTHON),
        ("python -c 'import helper; open(\"a.yml\")'", "helper.py a.yml"),
        ("python - <<EOF\nimport helper\nEOF\ncat a.yml", "helper.py a.yml"),
        ("cat <<EOF\na.yml $(cat b.yml)\nEOF", "b.yml"),
        ("cat <<'EOF' | python\nimport helper\nEOF", "helper.py"),
        ("python < tool.py", PYTHON),
        ("env A=1 time -p nice -n 5 srun -n 2 python tool.py", PYTHON),
        ("conda run -n lab python -m pkg.mod", PACKAGE),
        ("python -m pkg", PACKAGE + " pkg/__main__.py"),
        ("echo a.yml | xargs cat", "a.yml"),
        ("parallel 'bash tool.sh {}' ::: 1 2", SHELL),
        ("PYTHONPATH=lib python -c 'import far'", "lib/far.py"),
        ("diff <(sort a.yml) `echo b.yml`", "a.yml b.yml"),
        ("echo $(cat a.yml) $(< b.yml) plain # tool.py", "a.yml b.yml"),
        ("printf '%s' tool.py | tee -a run.log", ""),
        ("wc -l tool.py; cp tool.sh /dev/null", "tool.py tool.sh"),
        ("grep -o plain a.yml; unzip -o b.yml", "a.yml b.yml"),
        ("""awk '{ while ((getline l < "a.yml") > 0) print l >> "run.log" }' plain""", "a.yml plain"),
        ("Rscript -e 'source(\"R/util.R\")'", "R/util.R R/more.R"),
        ("perl -Ilib -e 'use My::Mod;'", "lib/My/Mod.pm"),
        ("until [ -e a.yml ] || [[ -s b.yml ]] || test -f plain; do sleep 1; done", ""),
        ("for f in lib.sh sub/tool.sh; do . $f; done", "lib.sh sub/tool.sh a.yml"),
        ("for d in sub conf; do (cd $d; cat a.yml c.yml); done", "sub/a.yml conf/c.yml"),
        ("c=a.yml; [ -n $X ] && c=b.yml; fit $c", "a.yml b.yml"),
        ("if true; then f=a.yml; cat $f; f=run.log; date > $f; fi", "a.yml"),
        ("f=a.yml; g() { local f=b.yml; }; g; cat $f", "a.yml"),
        ("echo tool.py || python", ""),
        ("plot --log a.yml -o b.yml; touch -r plain run.log", "a.yml b.yml"),
        ("matlab -batch \"run('a.yml')\"", "a.yml"),
        (".venv/bin/tool /etc/passwd", ""),
        ("cat a.yml; echo 'never closed", "a.yml"),
        (["python", "tool.py", "--config", "a.yml"], PYTHON + " a.yml"),
    ],
)
def test_files_that_a_command_reads(root, command, expected):
    assert reads(root, command) == set(expected.split())


@pytest.mark.parametrize(
    "command",
    [
        "fit > run.log",
        "fit 2>> run.log",
        "fit &> run.log",
        "fit | tee -a run.log",
        "fit -o run.log",
        "python tool.py --log=run.log",
        "rm -f run.log",
        "mv /dev/null run.log",
        "sed -i s/a/b/ run.log",
        "log=run.log; { date; } >> $log",
        "flock run.log fit",
        """python -c 'open("run.log", "a")'""",
        """python -c 'import logging; logging.basicConfig(filename="run.log")'""",
        """python -c 'from pathlib import Path; Path("run.log").write_text("a.yml")'""",
        """Rscript -e 'cat("a.yml", file = "run.log", append = TRUE)'""",
        """perl -e 'open(my $f, ">>", "run.log")'""",
    ],
)
def test_files_that_a_command_writes(root, command):
    written = Scanner(str(root)).command(command, {}).written
    assert {key for key in written if (root / key).exists()} == {"run.log"}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ('echo $A "${B:-$C}" $((D + 1)) $HOME $SLURM_JOB_ID $API_TOKEN $1 $?', "A B C D"),
        ("echo '$A' \\$B # $C", ""),
        ("A=1; for B in 1; do read C; echo $A $B $C $OWN; done", ""),
        ("A=$A; B=1 fit $B", "A B"),
        ("for ((i = 0; i < N; i++)); do echo $i; done", "N"),
        ("f() { local a=1; echo $a $b; }; b=2; f", ""),
        ("A=1 B=2; export B; bash -c 'echo $A $B'", "A"),
        ("cat <<EOF\n'$A'\nEOF\ncat <<'EOF'\n$B\nEOF", "A"),
        ("""awk '{ print $NF, ENVIRON["A"] }'; printenv B""", "A B"),
        (
            """python -c 'import os; os.environ["A"], os.getenv("B"), "C" in os.environ; os.environ["D"] = ""'""",
            "A B C",
        ),
        ("""Rscript -e 'Sys.getenv("A", "x")'; perl -e 'print $ENV{B}'""", "A B"),
    ],
)
def test_variables_that_a_command_names(root, command, expected):
    assert Scanner(str(root)).command(command, {"OWN": "1"}).variables == set(expected.split())


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("s.py", "def f():\n    from pkg import mod", PACKAGE),
        ("s.py", "import sys; sys.path.insert(0, 'lib'); import far", "lib/far.py"),
        ("sub/s.py", "sys.path.append(str(Path(__file__).resolve().parents[1] / 'lib')); import far", "lib/far.py"),
        ("sub/s.py", "here = os.path.dirname(__file__); sys.path += [os.path.join(here, '..')]; import tool", PYTHON),
        ("sub/s.py", "import helper", ""),
        ("s.py", "importlib.import_module('pkg.mod')", PACKAGE),
        (
            "s.py",
            "NAME = 'a.yml'\nopen(NAME); pd.read_csv(f'conf/{\"c\"}.yml'); open('plain')",
            "a.yml conf/c.yml plain",
        ),
        ("sub/s.py", "(Path(__file__).parent / 'a.yml').read_text()", "sub/a.yml"),
        ("s.py", "open(os.path.join(os.environ['DIR'], 'a.yml'))", "sub/a.yml"),
        ("s.py", "p.add_argument('--config', default='a.yml'); p.add_argument('--log', default='run.log')", "a.yml"),
        ("s.py", "'''a.yml'''\nprint('b.yml'); d.get('plain')  # tool.py", ""),
        ("s.py", "for f in glob.glob('conf/*.yml'): pass", "conf/c.yml conf/d.yml"),
        ("s.py", "subprocess.run([sys.executable, 'tool.py', x]); os.system(f'sh tool.sh {x}')", f"{PYTHON} {SHELL}"),
        ("s.py", "for name in os.listdir('conf'): pass", "conf/c.yml conf/d.yml"),
        ("s.py", "os.listdir('.'); os.walk(Path(__file__).parent); os.listdir(sys.argv[1])", ""),
        ("s.py", "Path('pkg').rglob('d*.py'); shutil.copytree('R', 'conf')", "pkg/inner/deep.py R/util.R R/more.R"),
        ("s.py", "def load(name):\n    return open(f'conf/{name}.yml')\nload('c')", "conf/c.yml"),
        ("sub/s.py", "def here():\n    return Path(__file__).parent\nopen(here() / 'a.yml')", "sub/a.yml"),
        ("s.py", "class C:\n    @property\n    def f(self):\n        return 'plain'\nopen(C().f)", "plain"),
        ("s.py", "def get(p): open(p)\ndef put(p): open(p, 'w')\nget(p='plain'); put('names' + x)", "plain"),
        ("s.py", "def get(p): open('conf/' + p)\ndef put(p): pass\nget('c.yml'); put('d.yml')", "conf/c.yml"),
        ("s.R", 'd <- "conf"; read.csv(glue("{d}/c.yml")); fread(cmd = "sort plain")', "conf/c.yml plain"),
        ("s.Rmd", '```{r child="R/util.R"}\n```\nIt is `r readLines("plain")`.', "R/util.R R/more.R plain"),
        ("a.py", "Path(__file__).with_suffix('.yml').read_text()", "a.yml"),
        ("s.py", "(files('conf') / 'c.yml').read_text(); pkgutil.get_data('conf', 'd.yml')", "conf/c.yml conf/d.yml"),
        ("s.R", 'x <- file.path("conf", "c.yml") %>%\n  readr::read_csv() |> write.csv("run.log")', "conf/c.yml"),
        ("s.R", 'lapply(list.files("lib", pattern = "[.]pm$", recursive = TRUE), f)', "lib/My/Mod.pm"),
        ("s.R", 'list.files("conf"); list.files(); dir(".")', "conf/c.yml conf/d.yml"),
        ("s.py", "exec(open('tool.py').read())", PYTHON),
        ("s.py", "import helper\nprint 'old', open('a.yml')", "helper.py a.yml"),
        ("s.py", "# coding: latin-1\nimport helper  # caf\udce9", "helper.py"),
        ("s.py", "\ufeffimport helper\r\n", "helper.py"),
        ("sub/s.sh", 'here="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\nsource "$here/../tool.sh"', "tool.sh"),
        ("sub/s.sh", 'cd "${0%/*}"; cat a.yml', "sub/a.yml"),
        ("sub/s.sh", 'source "$(where)/tool.sh"', "sub/tool.sh a.yml"),
        ("s.sh", "# caf\udce9\r\ncat a.yml\r\nbash s.sh", "a.yml s.sh"),
        ("s", "#!/bin/sh\nexec python tool.py", PYTHON),
        (
            "s.py",
            "importlib.import_module(f'pkg.inner.{name}')",
            "pkg/__init__.py pkg/inner/__init__.py pkg/inner/deep.py",
        ),
        ("s.py", "path = 'a.yml'; open(path); path = sys.argv[1]; open(path, 'w')", "a.yml"),
        ("s.py", "C = 'a.yml'; open(C); json.dump({'config': C}, f); np.savez(out, config=C)", "a.yml"),
        ("s.py", "from PIL import Image; Image.open('a.yml'); Path('b.yml').open('rb')", "a.yml b.yml"),
        ("s.ipynb", '{"cells": [{"cell_type": "code", "source": ["%time x\\n", "import helper"]}]}', "helper.py"),
        ("s.R", 'f <- "a.yml"; x <- read.csv(f); saveRDS(f, "run.log"); rm(f)', "a.yml"),
        ("sub/s.Rmd", 'See "b.yml"\n```{r}\nread.csv("../plain")\n```', "plain"),
        ("s.R", 'source(here::here("R", "util.R")) # source("tool.py")', "R/util.R R/more.R"),
        ("s.R", 'd <- "R"\nsys.source(file.path(d, "more.R"), envir = e)\nread.csv("a.yml")', "R/more.R a.yml"),
        ("s.R", 'for (f in list.files("R", full.names = TRUE)) source(f)', "R/util.R R/more.R"),
        ("s.R", 'message("a.yml"); system2("python", c("tool.py"))', PYTHON),
        ("s.pl", 'use FindBin;\nuse lib "$FindBin::Bin/lib";\nuse My::Mod;\nopen(F, "<a.yml");', "lib/My/Mod.pm a.yml"),
        ("lib/s.jl", 'include("far.py")', "lib/far.py"),
    ],
)
def test_files_that_a_script_reads(root, name, text, expected):
    write(root, {name: text})
    named = Scanner(str(root)).script(name)
    assert {key for key in named.files - named.written if (root / key).is_file()} == set(expected.split())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cat conf/*.yml none/*.txt; rm -f *.tmp", "conf/*.yml none/*.txt"),
        ("case $1 in *.txt) ;; *) ;; esac; [[ $1 == a* ]]", ""),
        ("cd conf; for f in ?.yml; do fit $f; done", "conf/?.yml"),
        ("fit --configs 'conf/*.yml'; grep 'a*' plain", "conf/*.yml"),
        ("""python -c 'Path("conf").glob("*.yml")'""", "conf/*.yml"),
    ],
)
def test_patterns_that_a_command_reads(root, command, expected):
    assert Scanner(str(root)).command(command, {}).globs == set(expected.split())


def test_commands_that_change_the_status_of_a_file(root):
    scanner = Scanner(str(root))
    for command in ("chmod +x a", "ln a b", "cp -al a b", "find . | xargs chgrp lab", "python -c 'os.chmod(p, 1)'"):
        assert scanner.command(command, {}).changes_status, command
    for command in ("ln -sf a b", "cp a b", "echo chmod"):
        assert not scanner.command(command, {}).changes_status, command


def test_an_absent_file_is_named_only_if_it_looks_like_a_path_or_would_be_imported(root):
    named = Scanner(str(root)).command("fit fast 0.5 later.yml new/file; python -c 'import os, later'", {})
    assert named.files == {"later.yml", "new/file", "later.py", "later/__init__.py"}


def test_a_script_that_was_made_anew_is_read_again(root):
    scanner = Scanner(str(root))
    assert "a.yml" not in scanner.command("python tool.py; bash made.sh", {}).files
    write(root, {"helper.py": "open('a.yml')", "made.sh": "cat b.yml"})
    scanner.forget("helper.py")
    scanner.forget("made.sh")
    assert {"a.yml", "b.yml"} <= scanner.command("python tool.py; bash made.sh", {}).files


def test_a_value_may_be_a_path_or_hold_some(root):
    scanner = Scanner(str(root))
    assert scanner.value("my notes.txt").files >= {"my notes.txt"}
    assert scanner.value("--fast --config a.yml").files == {"a.yml"}
    assert scanner.value("tool.py").files == {"tool.py", "helper.py"}
    assert not scanner.value("fast").files


def test_variables_that_count():
    assert all(map(affects_result, "REF GENOME AUTHOR MAX_TOKENS SORT_KEY PASSES DATA_PATH SEED".split()))
    assert not any(
        map(affects_result, "HOME PATH TMPDIR SLURM_JOB_ID OMP_NUM_THREADS THREADS PWFLOW_CORES RANDOM".split())
    )
    assert not any(map(affects_result, "HF_TOKEN AWS_SECRET_ACCESS_KEY PGPASSWORD DB_PASS OPENAI_API_KEY".split()))


def test_a_path_may_be_a_constant_of_another_module(root):
    write(
        root, {"paths.py": "from pathlib import Path\nCONF = Path(__file__).parent / 'conf'\nA = 'a.yml'\nB = 'b.yml'"}
    )
    script = "import paths; from paths import A; open(paths.CONF / 'c.yml'); read(A)"
    assert reads(root, ["python", "-c", script]) == {"paths.py", "conf/c.yml", "a.yml"}


def test_the_projects_own_package_is_followed_where_it_is_installed_in_place(root):
    package = {"src/lab/__init__.py": "", "src/lab/cli.py": "from lab import model", "src/lab/model.py": ""}
    write(root, package | {"pyproject.toml": '[project.scripts]\nlab-fit = "lab.cli:main"\n'})
    for command in ("lab-fit", "python -m lab.cli", "python -c 'import lab.cli'"):
        assert reads(root, command) == set(package), command


def test_a_declared_script_is_followed_as_the_command_starts_it(root):
    write(root, {"s.py": "import far"})
    scanner = Scanner(str(root))
    runs = scanner.command(f"PYTHONPATH=lib python {INPUT}", {}).runs
    assert "lib/far.py" in scanner.script("s.py", runs).files
    assert "lib/far.py" not in scanner.script("s.py").files


def test_the_includes_of_a_declared_source_count_only_where_it_is_compiled(root):
    scanner = Scanner(str(root))
    runs = scanner.command(f"cc -Ilib -c {INPUT}", {}).runs
    assert scanner.script("src/main.c", runs).files == {"src/near.h", "lib/far.h"}
    assert not scanner.script("src/main.c").files


def test_a_program_without_a_first_line_is_a_shell_script_and_a_binary_is_only_a_file(root):
    write(root, {"text": "cat a.yml", "binary": "\x7fELF\0\ncat b.yml"})
    assert reads(root, "./text; ./binary") == {"text", "binary", "a.yml"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.sh", "cat a.yml\n" + "$(" * 5000),
        ("s.sh", "cat a.yml\n" + "".join(f"f{i}() {{ f{i + 1} $1a; f{i + 1} $1b; }}\n" for i in range(40)) + "f0"),
        ("s.sh", "cat a.yml; x=a\n" + "x=$x$x\n" * 60),
        ("s.sh", "cat a.yml\n" + "".join(f'if f; then x="$x $x {i}"; fi\n' for i in range(60))),
        ("s.py", "open('a.yml')\nx = " + "'a' + " * 50_000 + "'a'"),
        ("s.py", "open('a.yml'); open('\\0\\ud800'); x = x + x"),
        ("s.R", 'read.csv("a.yml")\n' + "f(" * 5000),
    ],
    ids=range(7),
)
def test_a_script_that_cannot_be_followed_to_its_end_gives_what_came_before(root, name, text):
    write(root, {name: text})
    assert "a.yml" in Scanner(str(root)).script(name).files


def test_an_output_is_named_by_its_own_key_even_if_it_is_a_bare_word_and_absent(root):
    scanner = Scanner(str(root), {"index": "index", "link/made": "results/made"}.get)
    assert scanner.command("fit index fast link/made", {}).files == {"index", "results/made"}


@pytest.mark.parametrize(
    ("command", "files", "found"),
    [
        ("Rscript s.R", {"s.R": "box::use(\n dplyr[filter],\n u = ./R/util[f])"}, "s.R R/util.R R/more.R"),
        ("octave s.m", {"s.m": "addpath('lib');\n% unused\nx = f(1)", "f.m": "g", "lib/g.m": "", "unused.m": ""},
         "s.m f.m lib/g.m"),
        ("octave --eval 'f(1)'", {"f.m": ""}, "f.m"),
        ("rsync -a --files-from=list conf/ copy/", {"list": "c.yml\n"}, "list conf/c.yml"),
    ],
)  # fmt: skip
def test_modules_and_lists_that_name_no_path_are_followed(root, command, files, found):
    write(root, files)
    named = Scanner(str(root)).command(command, {})
    assert {key for key in named.files if (root / key).is_file()} == set(found.split())
