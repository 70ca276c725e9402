"""Messages, and the processes and connections that carry them."""
