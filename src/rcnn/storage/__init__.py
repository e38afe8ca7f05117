"""Files on disk: atomic writes, model metadata, checksums and the migration of older formats."""
