"""The pure scheduler: events in, actions out. It opens nothing and reads no clock.

Read `messages` first, and then `scheduler`, which handles each event with the help of the other modules.
"""
