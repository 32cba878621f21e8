"""Compiles a step ahead of time, for devices that need not be here, and reads the compiled program."""
