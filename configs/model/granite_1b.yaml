# Granite 3.1 1B-A400M
name: granite_1b
num_experts: 32
top_k: 8
hidden: 1024
intermediate: 512
