"""Workers that join a running workflow by themselves, over ZeroMQ with CURVE."""
