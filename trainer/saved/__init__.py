"""Opens a run's checkpoint or a Hugging Face model, to evaluate, sample or export it."""
