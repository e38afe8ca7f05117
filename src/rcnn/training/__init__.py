"""Training: the loop, its data and optimizer, checkpoints, validation, and the SVM phase of R-CNN and SPPNet."""
