# What does a long batch cost, and what does the reduced combine save?
model: qwen3_30b
hydra:
  sweeper:
    params:
      combine: exact,reduced
      tokens: 512,2048,4096
