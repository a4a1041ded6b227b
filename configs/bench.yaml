defaults:
  - bench_schema
  - common
  - model: null  # a name below, a YAML file or a config.json; null is those of the standard cells
  - _self_

stages: null  # of [route,group,exchange_rank,exchange_expert,ffn,ffn_fp8,ffn_w4,layer,layer_link,host,host_layer,compile,growth,serve]; null is all but layer_link and serve
tokens: null  # on each rank, such as 128 or [8,128]; null is those of the standard cells
ranks: null  # such as 4 or [4,8]; null is those of the standard cells
weights: null  # bf16, fp8, mxfp4 or int4: only those cells of the stages ffn_w4, layer, layer_link and serve
samples: 15  # timed replays of each contender
