defaults:
  - trace_schema
  - _self_

checkpoint: ibm-granite/granite-3.1-1b-a400m-instruct  # a folder, or a name on the Hub
prompts: null  # a text file with one prompt on each line
max_tokens: 2048  # of one prompt; a longer one is cut
dtype: bfloat16  # float16 or float32
device: auto  # cuda or cpu; auto takes the GPUs where there are any
output: trace.safetensors  # a new file
