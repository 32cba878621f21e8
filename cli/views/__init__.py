"""Tables, curves and lines for the terminal."""
