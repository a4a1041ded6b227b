defaults:
  - run_schema
  - common
  - model: default  # one of the models below; change a field as in model.top_k=4
  - _self_

ranks: null  # null is 4, or what torchrun started
tokens: 8  # on each rank
dtype: bfloat16  # float16 or float32
combine: exact  # or reduced
quantize: null  # fp8 or int8: how dispatch moves the rows
shared_ranks: 0  # ranks that hold only a shared expert
shrink: null  # true or false: narrow the experts to fit a small machine; null does so on the CPU
repeats: null  # timed rounds; null is 20 on a GPU and 3 on the CPU
