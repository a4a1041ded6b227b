# DeepSeek-V4-Flash, in a layer that has a router: the first three choose experts from a table.
name: deepseek_v4
num_experts: 256
top_k: 6
hidden: 4096
intermediate: 2048
activation: {name: clamped_swiglu, alpha: 1.0, beta: 0.0, limit: 10.0}
shared_experts: 1
scoring: sqrt_softplus
selection_bias: true
scale: 1.5
