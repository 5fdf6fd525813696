"""From a measured capacity to a fleet and its cost. docs/sizing.md gives the method."""
