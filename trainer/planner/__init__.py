"""Estimates a step's memory and time without compiling it, and searches for the best mesh."""
