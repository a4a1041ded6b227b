# Kimi K2.5, whose text model has the layers of Kimi-K2
name: kimi_k2_5
num_experts: 384
top_k: 8
hidden: 7168
intermediate: 2048
shared_experts: 1
scoring: sigmoid
selection_bias: true
scale: 2.827
