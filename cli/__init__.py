"""The typer commands and everything that is printed."""
