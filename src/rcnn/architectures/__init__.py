"""One file per architecture: its idea, parts, constants and training phases. `registry.py` lists them."""
