defaults:
  - run_schema
  - common
  - model: default  # a name below, a YAML file or a config.json; change a field as in model.top_k=4
  - _self_

ranks: null  # null is 4, or what torchrun started
tokens: 8  # on each rank
workload: uniform  # zipf, hot, uneven, granite (a shipped trace) or the path of a trace
zipf_exponent: 1.0  # of workload=zipf
trace_layer: null  # the layer of a trace to replay; null is the middle one, and all studies every layer
placement: linear  # or planned: by plan_placement, from the workload's demand
spare_slots: 0  # replicas of hot experts that the planner may add
dtype: bfloat16  # float16 or float32
weights: null  # fp8, fp8_channel, mxfp4 or int4: the experts' format; null is dtype
combine: exact  # or reduced
quantize: null  # fp8 or int8: how dispatch moves the rows
shared_ranks: 0  # ranks that hold only a shared expert
tile_order: null  # row_major, column_major or grouped, for the experts on a GPU
profile: false  # true times each rank's waits for each peer, and names a straggler
shrink: null  # true or false: narrow the experts to fit a small machine; null does so on the CPU
repeats: null  # timed rounds; null is 20 on a GPU and 3 on the CPU
