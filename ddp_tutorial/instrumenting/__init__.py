"""What `check` and `profile` share: running an unchanged script, and protecting files."""
