"""One decoder, built from parts that name logical axes only."""
