# gpt-oss-20b. Its softmax over the top K equals a renormalised softmax.
name: gpt_oss_20b
num_experts: 32
top_k: 4
hidden: 2880
intermediate: 2880
activation: clamped_swiglu
expert_bias: true
router_bias: true
