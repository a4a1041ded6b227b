# Mixtral-8x7B
name: mixtral_8x7b
num_experts: 8
top_k: 2
hidden: 4096
intermediate: 14336
