"""Commands that start with no shell behave as they would in one."""

import os


def test_an_exported_shell_function_and_a_script_with_no_first_line_run(project):
    project.write("script", "echo script > $1\n").chmod(0o755)
    project.workflow("""
        file("a", run="touch {output}")
        file("b", "./script", "{input} {output}")
    """)
    project.run("a", "b", env={"BASH_FUNC_touch%%": '() { echo function > "$1"; }'})
    assert (project.read("a"), project.read("b")) == ("function\n", "script\n")


def test_a_redirection_to_a_new_file_needs_no_shell_and_any_other_still_works(project):
    project.write("script", "echo script").chmod(0o755)
    project.write("there", "a longer text than the new one")
    os.mkfifo(project / "pipe")
    project.workflow("""
        task("default", [
            file("env", run="env > {output}"),
            file("echo", run="echo 'a  b' {task} > {output}"),
            file("plain", run="./script > {output}"),
            file("function", run="date > {output}"),
            task("again", run="basename a/b > there"),
            task("write", run="basename a/c > pipe"),
            file("read", run="cat pipe > {output}"),
        ])
        task("nowhere", run="env > no/folder")
        task("full", run="echo text > /dev/full")
    """)
    project.env.pop("SHLVL", None)
    project.run("-j8", env={"BASH_FUNC_date%%": "() { echo function; }"})
    assert "PWFLOW_TASK=env" in project.read("env") and "SHLVL" not in project.read("env")
    made = [project.read(name) for name in ("echo", "plain", "function", "there", "read")]
    assert made == ["a  b echo\n", "script\n", "function\n", "b\n", "c\n"]
    assert (project / "env").stat().st_mode == (project / "plain").stat().st_mode
    assert "no/folder: No such file" in project.run("nowhere", status=2).err
    assert "No space left" in project.run("full", status=2).err


def test_a_simple_command_starts_with_no_shell(project):
    project.workflow("""task("default", run="python3 -c 'import os; print(os.environ.get(\\"SHLVL\\"))'")""")
    project.env.pop("SHLVL", None)
    assert project.run(env={"PATH": "/usr/bin:/bin:" + project.env["PATH"]}).out == "None\n"
