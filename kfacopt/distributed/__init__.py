"""The only caller of torch.distributed."""
