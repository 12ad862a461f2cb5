"""Running one side of an example and recording what it did."""
