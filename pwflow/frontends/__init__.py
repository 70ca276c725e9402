"""The two workflow languages."""
