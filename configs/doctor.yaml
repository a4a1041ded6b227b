defaults:
  - doctor_schema
  - _self_

device: auto  # cuda makes the lack of a GPU a failure; cpu leaves the GPUs alone
ranks: null  # 2 to 8; null is one for each GPU, and at least 2
mps: null  # true or false; null starts a private daemon when ranks share a GPU
timeout: 60  # seconds that a rank waits for a silent peer
