"""A large -j under a low limit on open files runs fewer recipes at a time."""


def test_held_output_does_not_use_up_the_descriptors(project):
    project.write("Makefile", ".PHONY: all\nall: $(addsuffix .out,$(shell seq 60))\n%.out:\n\t@sleep 0.1; touch $@\n")
    project.run("-O", "-j60", prefix=("prlimit", "--nofile=64"))
    assert len(list(project.path.glob("*.out"))) == 60
