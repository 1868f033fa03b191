"""Runs inside the script's processes, to time its steps."""
