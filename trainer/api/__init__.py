"""The Python interface, which the commands call too. Importing it loads no JAX."""
