"""The memory-saving operations under the model, each with its own backward pass."""
