"""From a config to a trained model: the plan, the step, the loop and the run folder."""
