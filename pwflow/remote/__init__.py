"""What is sent to the hosts. Python 3.8 and its standard library only."""
