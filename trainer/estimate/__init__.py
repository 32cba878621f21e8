"""A model of what a step costs on a cluster, and the search for the cheapest layout. It compiles nothing."""
