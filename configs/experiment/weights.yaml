# What do smaller weights save?
model: qwen3_30b
hydra:
  sweeper:
    params:
      tokens: 8,512
      weights: null,fp8,fp8_channel,mxfp4,int4
