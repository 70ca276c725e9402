"""The Makefile front end: it reads and builds as GNU make 4.3 does."""
