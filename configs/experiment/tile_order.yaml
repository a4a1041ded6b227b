# In which order should a GPU visit the experts' tiles?
model: qwen3_30b
hydra:
  sweeper:
    params:
      tokens: 128,2048
      tile_order: row_major,column_major,grouped
