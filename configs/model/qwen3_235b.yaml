# Qwen3-235B-A22B
name: qwen3_235b
num_experts: 128
top_k: 8
hidden: 4096
intermediate: 1536
