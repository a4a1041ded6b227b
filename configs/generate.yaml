defaults:
  - generate_schema
  - common
  - _self_

checkpoint: null  # a folder, or a name on the Hugging Face Hub
prompt: null  # the text to continue
chat: false  # true sends the prompt as a user's message, in the model's chat template
new_tokens: 32  # the most to generate
temperature: 0  # 0 is greedy; above it, tokens are sampled with the seed
ranks: null  # null is what torchrun started, or one for each GPU, or 2 on the CPU
dtype: null  # bfloat16, float16 or float32; null is bfloat16 on a GPU and float32 on the CPU
max_tokens: 256  # a rank's tokens in one round; a longer prompt takes several
