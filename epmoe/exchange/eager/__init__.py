"""The transports that run on the host in PyTorch: `host` and `collective`."""
