"""The fused layer on Hopper: its kernel and its launcher."""
