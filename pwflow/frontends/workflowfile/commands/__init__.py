"""Commands with placeholders, and enough of bash's syntax to fill them in safely. Start at command.py."""
