"""A preview of many outputs in one folder works from a listing of it, and prints in batches."""


def test_a_preview_tells_the_missing_outputs_from_those_that_are_there(project):
    project.workflow("""
        rule("{folder}/{name}.txt", [], "touch {output}")
        rule("{name}.copy", "out/{name}.txt", "cp {input} {output}")
        names = [*range(600), "Upper", "é", "link"]
        task("default", [expand("{name}.copy", name=names), expand("absent/{name}.txt", name=names)])
    """)
    for name in (3, 500, "Upper", "é"):
        project.write(f"out/{name}.txt")
        project.write(f"{name}.copy")
    project.write("501.copy")
    (project / "out/link.txt").symlink_to("nothing")
    lines = project.run("-n", "-s").out.splitlines()
    reasons = dict(line.split(": ", 1) for line in lines)
    assert len(lines) == len(reasons) == 3 * 603 - 8
    assert not {"out/500.txt", "out/Upper.txt", "out/é.txt", "500.copy"} & reasons.keys()
    assert reasons["out/link.txt"] == reasons["absent/599.txt"] == "it is missing"
    assert reasons["501.copy"] == "it has no record, and its input out/501.txt is made anew"
