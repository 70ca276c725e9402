"""Decides what is out of date, in make's order, and turns recipes into jobs."""
