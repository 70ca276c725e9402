"""Make for clusters."""

__version__ = "0.1.0"
