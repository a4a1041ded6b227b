# Qwen3-30B-A3B
name: qwen3_30b
num_experts: 128
top_k: 8
hidden: 2048
intermediate: 768
