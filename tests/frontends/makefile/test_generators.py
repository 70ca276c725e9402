"""Makefiles that CMake and the autotools write, with pwflow as the make that they find."""

import subprocess

import pytest

from tests.frontends.makefile.comparing import link_named_make
from tests.testbed.needs import need


@pytest.fixture
def shell(project):
    need("gcc")
    project.write("greeting.h", "const char *greeting(void);\n")
    project.write("greeting.c", '#include "greeting.h"\nconst char *greeting(void) { return "hello"; }\n')
    project.write(
        "main.c", '#include <stdio.h>\n#include "greeting.h"\nint main(void) { return puts(greeting()) < 0; }\n'
    )
    project.write("other.c", "int other;\n")
    env = link_named_make(project.scratch / "bin")
    (project.scratch / "bin/gmake").symlink_to("make")  # CMake looks for that name first

    def run(command):
        done = subprocess.run(command, shell=True, cwd=project.path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "This is pwflow" in run("make -v")
    return run


CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.13)
project(hello C)
add_library(greeting greeting.c other.c)
add_executable(hello main.c)
target_link_libraries(hello greeting)
"""


def test_a_cmake_project_builds_and_then_has_nothing_to_do(project, shell):
    need("cmake")
    project.write("CMakeLists.txt", CMAKE_LISTS)
    shell("cmake -S . -B build")
    assert f"CMAKE_MAKE_PROGRAM:FILEPATH={project.scratch}/bin/gmake" in project.read("build/CMakeCache.txt")
    assert shell("make -C build -j2").count("Building C object") == 3
    assert shell("build/hello") == "hello\n"
    again = shell("make -C build")
    assert "Built target hello" in again and "Building" not in again and "Linking" not in again
    assert shell("touch greeting.h; make -C build").count("Building C object") == 2


def test_an_automake_project_builds_and_then_has_nothing_to_do(project, shell):
    need("autoreconf", "autoconf")
    need("automake")
    lines = ["AC_INIT([hello], [1])", "AM_INIT_AUTOMAKE([foreign])", "AC_PROG_CC", "AC_CONFIG_FILES([Makefile])"]
    project.write("configure.ac", "\n".join([*lines, "AC_OUTPUT\n"]))
    project.write("Makefile.am", "bin_PROGRAMS = hello\nhello_SOURCES = main.c greeting.c other.c greeting.h\n")
    shell("autoreconf -i && mkdir build && cd build && ../configure")
    assert shell("cd build; make -j2").count(" -c -o ") == 3
    assert shell("build/hello") == "hello\n"
    assert shell("cd build; make") == "make: Nothing to be done for 'all'.\n"
    assert shell("touch greeting.h; cd build; make").count(" -c -o ") == 2
    shell("cd build; make install DESTDIR=$PWD/../staged")
    assert (project / "staged/usr/local/bin/hello").exists()
