"""What the `farm` backend of torch.compile is made of."""
