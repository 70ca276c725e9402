"""The master's side of environments, images and cache folders."""
