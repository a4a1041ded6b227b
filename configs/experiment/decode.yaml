# How does a decode step's latency grow with the batch and the ranks?
model: qwen3_30b
hydra:
  sweeper:
    params:
      ranks: 4,8
      tokens: 1,8,32,128
