"""The experts on Hopper: wgmma and TMA kernels, and their launcher."""
