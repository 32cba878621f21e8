"""One reader for each file format. `base.py` defines a reader, and `formats.py` lists them."""
