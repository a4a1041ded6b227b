# What does unequal load cost, and which rank holds up the others?
model: granite_1b
tokens: 128
profile: true
hydra:
  sweeper:
    params:
      workload: uniform,zipf,hot,uneven,granite
