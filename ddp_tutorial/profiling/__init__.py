"""`ddp-tutorial profile`: time a few steps of an unchanged script, and say why they are slow."""
