"""The parts that run on the final detections."""
