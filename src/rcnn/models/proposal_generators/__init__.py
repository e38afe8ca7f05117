"""The parts that propose regions: selective search, the sliding window and the region proposal network."""
