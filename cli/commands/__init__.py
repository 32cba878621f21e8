"""Each command parses its options, calls the trainer and hands the result to a view."""
