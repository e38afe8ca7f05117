"""The detector and its parts, the model file, and the torch runtime of a trained model."""
