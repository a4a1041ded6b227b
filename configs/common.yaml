device: auto  # cuda or cpu; auto takes the GPUs where there are any
transport: auto  # nvshmem, symm_mem, host or collective
backend: auto  # of the process group: nccl with a GPU for each rank, else gloo
mps: null  # true or false; null starts a private daemon when ranks share a GPU
timeout: 60  # seconds that a rank waits for a silent peer
seed: 0  # of the inputs and the weights
output: null  # a new or empty folder; null makes one under outputs/
