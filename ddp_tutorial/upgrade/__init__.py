"""`ddp-tutorial upgrade`. `command.py` handles the files, and the other modules convert them."""
