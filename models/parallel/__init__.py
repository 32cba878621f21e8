"""How a model is spread over a mesh: collectives, and context, expert and pipeline parallelism."""
