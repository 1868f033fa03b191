"""A reveal.js deck for each executed notebook."""
