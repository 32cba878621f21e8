"""The parts of a decoder layer. They name logical axes only."""
