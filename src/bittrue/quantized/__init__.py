"""Where a plan's quantizers lie in a graph, their state, and the scales that follow from it."""
