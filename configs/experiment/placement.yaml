# How much of the imbalance does the planner remove?
model: granite_1b
ranks: 8
tokens: 128
spare_slots: 8
hydra:
  sweeper:
    params:
      workload: zipf,hot,granite
      placement: linear,planned
