"""Datasets, and the order in which ranks read them."""
