"""Datasets of labelled images."""
