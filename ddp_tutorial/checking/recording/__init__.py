"""Runs inside the script's processes, to record events and to protect the user's files."""
