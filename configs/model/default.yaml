# The shape of the MoeDistributedDispatchV2 operator
name: default
num_experts: 160
top_k: 8
hidden: 5120
intermediate: 1536
