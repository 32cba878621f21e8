"""From files to packed, resumable batches."""
