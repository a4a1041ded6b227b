# OLMoE-1B-7B
name: olmoe
num_experts: 64
top_k: 8
hidden: 2048
intermediate: 1024
renormalize: false
