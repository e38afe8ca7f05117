"""Networks that map images to feature maps."""
