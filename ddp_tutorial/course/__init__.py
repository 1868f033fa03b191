"""Find, run, export and publish the lessons. Their plots and exercises are here too."""
