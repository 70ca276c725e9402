"""The container engines, the best first. They are apart from `engines.py` since every start reads the settings."""

APPTAINERS = ("apptainer", "singularity")
ENGINES = (*APPTAINERS, "podman", "docker")
