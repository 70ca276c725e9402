"""The examples, with their real programs and data."""

import os
import shutil
import struct

import pytest

from tests.checkout import CHECKOUT
from tests.project import PWFLOW
from tests.testbed.needs import need, need_variant_calling

CRAB = "/usr/lib/python3/dist-packages/astroquery/ukidss/tests/data/image.fits"


def copy_example(project, name, *files):
    for file in ("Workflowfile", *files):
        shutil.copy(CHECKOUT / "examples" / name / file, project.path)


def three_hosts(project, ssh_hosts):
    hosts = ["node1 1", "node2 1", {"name": "node3", "cores": 1, "branch": "node1"}]
    return ssh_hosts.write_hosts(project.scratch, hosts)


def hosts_used(run):
    return {event["host"] for event in run.events("attempt_ended")}


def test_the_library_survey_reruns_only_what_a_param_touches(project):
    example = CHECKOUT / "Workflowfile.example"
    assert len(project.run("-f", example).ran) > 20
    assert "| asyncio |" in project.read("out/report.md")
    assert project.run("-f", example).ran == []
    assert project.run("-f", example, "top=3").ran == ["out/most-imported.txt", "out/report.md"]
    assert len(project.read("out/most-imported.txt").splitlines()) == 3


def variants(project):
    return [line.split("\t")[:5] for line in project.read("calls.vcf").splitlines() if not line.startswith("#")]


def test_variant_calling_on_three_hosts_finds_what_a_serial_run_does(project, ssh_hosts):
    need_variant_calling()
    copy_example(project, "variant-calling")
    project.run("-j1", "chunks=1", "regions=1")
    serial = variants(project)
    project.run("--clean", "chunks=1", "regions=1")
    assert all(name.startswith("work/logs/") for name in project.files())

    hosts = three_hosts(project, ssh_hosts)
    run = project.run("-f", "Workflowfile", "-j", hosts)
    assert len(serial) == 88
    assert variants(project) == serial
    assert hosts_used(run) == {"node1", "node2", "node3"}

    again = project.run("-j", hosts)
    assert again.started == again.events("host_up") == []
    assert "nothing to do" in again.err


@pytest.fixture
def crab():
    need("mProject", apt="montage")
    path = os.environ.get("PWFLOW_TEST_CRAB", CRAB)
    if not os.path.isfile(path):
        pytest.skip("needs an image: apt install python3-astroquery, or set PWFLOW_TEST_CRAB to its ukidss image.fits")
    return path


def picture_size(path):
    return struct.unpack(">II", path.read_bytes()[16:24])


def test_the_mosaic_grows_its_graph_across_hosts(project, ssh_hosts, crab):
    copy_example(project, "mosaic")
    arguments = "-j", three_hosts(project, ssh_hosts), f"crab={crab}"
    assert "unknown until work/overlaps.tbl is built" in project.run("-n", *arguments).out
    run = project.run(*arguments)
    assert sum(name.startswith("work/differences/") for name in run.ran) == 42
    assert hosts_used(run) == {"node1", "node2", "node3"}
    assert "changed during the run" not in run.err
    assert all(300 <= side < 310 for side in picture_size(project / "mosaic.png"))
    assert (project / "mosaic.png").stat().st_size > 30_000  # a blank picture packs into far less
    assert project.run(*arguments).started == []


def test_the_mosaic_takes_the_users_own_images(project, crab):
    copy_example(project, "mosaic")
    tiles = [f"work/raw/t{column}{row}.fits" for column in (0, 1) for row in (0, 1)]
    project.run(f"crab={crab}", *tiles)
    (project / "work/raw").rename(project / "mine")
    assert len([name for name in project.run("images=mine").ran if name.startswith("work/corrected/")]) == 4
    assert all(166 <= side < 176 for side in picture_size(project / "mosaic.png"))


def test_the_sample_sheet_resumes_and_reruns_only_changed_rows(project):
    copy_example(project, "sample-sheet", "samples.csv", "ising.py")
    project.run()
    assert project.read("logs/critical.log") == "starting at sweep 600\n"
    order = {row.split(",")[0]: float(row.split(",")[-1]) for row in project.read("summary.csv").splitlines()[1:]}
    assert order["cold"] > 0.9 > 0.3 > order["hot"]

    project.write("samples.csv", project.read("samples.csv") + "tepid,8,2.4,100\n")
    assert project.run().ran == ["results/tepid.csv", "summary.csv"]

    project.edit("hot,16,3.5,400", "hot,16,4.5,200", "samples.csv")
    assert project.run().ran == ["results/hot.csv", "summary.csv"]
    assert project.read("logs/hot.log") == "starting at sweep 0\n"

    project.edit("tepid", "cold", "samples.csv")
    assert "the sample 'cold' is repeated, on lines 2 and 7" in project.run(status=2).err


def test_the_sweep_builds_its_pinned_environment_once_and_archives_each_trial(project):
    copy_example(project, "sweep", "requirements.txt", "pwflow.yml")
    project.env["PATH"] += ":" + os.path.dirname(PWFLOW)  # for uv
    assert len(project.run("--trial", "low", "noise=0.05").events("software", did="built")) == 1
    assert project.run("--trial", "high", "noise=0.5").events("software") == []
    tables = (next(project.path.glob(f"archive/{trial}/*/outputs/ranking.csv")) for trial in ("low", "high"))
    low, high = (table.read_text().splitlines()[1].split(",") for table in tables)
    assert float(low[2]) < 0.1 < 0.3 < float(high[2])
    assert f"numpy=={low[3]};" in project.read("requirements.txt")


def test_the_redundancy_study_trains_and_judges(project):
    copy_example(project, "redundancy")
    project.run("jobs=300", "seeds=2", "episodes=6", "loads=0.3")
    names, _, row = (line.split(" | ") for line in project.read("verdict.md").splitlines())
    slowdown = {name: float(cell.split()[0]) for name, cell in zip(names[1:], row[1:], strict=True)}
    assert max(slowdown["learned"], slowdown["small:20"]) < 1.35 < slowdown["none"]
