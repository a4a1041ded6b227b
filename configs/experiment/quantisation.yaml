# What does a quantised dispatch save?
model: qwen3_30b
hydra:
  sweeper:
    params:
      tokens: 8,512
      quantize: null,fp8,int8
