"""One frozen settings class for each part of a detector. `rcnn.config.Config` composes them.

They are in a package of their own, not in the parts' modules, because an ONNX model exposes them without importing
torch. Lengths are in pixels of the resized image, and the defaults are those of the model `small`.
"""
