"""The experts in Triton: for fp32, and for every GPU other than Hopper."""
