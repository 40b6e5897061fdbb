"""Short training scripts as people write them, at AdamW's best rate and far below it."""
