"""The pure scheduler: events in, actions out. It opens nothing and reads no clock."""
