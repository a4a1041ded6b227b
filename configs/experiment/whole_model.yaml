# What does a placement for each layer gain over one for all layers?
model: granite_1b
workload: granite
trace_layer: all
ranks: 8
tokens: 32
spare_slots: 8
