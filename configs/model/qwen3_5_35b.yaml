# Qwen3.5-35B-A3B
name: qwen3_5_35b
num_experts: 256
top_k: 8
hidden: 2048
intermediate: 512
shared_experts: 1
shared_gate: true
