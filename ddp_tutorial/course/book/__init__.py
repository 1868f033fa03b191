"""The course as a web site, which Sphinx and MyST-NB build from the executed notebooks."""
